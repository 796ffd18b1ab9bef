// What a benchmark measures: an engine in this process, or a server.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/id.h"

namespace sapwood {
struct EngineOptions;
}

namespace sapwood::cli::bench {

using Clock = std::chrono::steady_clock;

struct TargetInfo {
  std::string model;
  std::string place;  // a device or a URL
  int vocabulary = 0;
};

struct Prompt {
  int request = 0;  // no other open request has it
  std::vector<TokenId> tokens;
  int output_tokens = 0;  // exactly: EOS is ignored
  double temperature = 0;
  std::string cache_salt;
  bool wants_reply = false;  // which costs the client time
};

struct Arrival {
  int request = 0;
  int new_tokens = 0;
  bool last = false;
  Clock::time_point time;
  // If the prompt wanted its reply:
  std::vector<TokenId> tokens;  // the new ones
  int cached_tokens = 0;        // of the prompt; the largest among a request's arrivals counts
};

// Everything here throws a StartupError if the target fails.
class Target {
 public:
  virtual ~Target() = default;

  virtual const TargetInfo& info() const = 0;
  virtual void send(Prompt prompt) = 0;

  // What has arrived since the last call. Returns when a request ends or at the deadline, and may
  // return sooner.
  virtual std::vector<Arrival> receive(Clock::time_point deadline) = 0;
};

std::unique_ptr<Target> make_offline_target(const EngineOptions& options);
std::unique_ptr<Target> make_http_target(const std::string& url, const std::string& api_key);

}  // namespace sapwood::cli::bench
