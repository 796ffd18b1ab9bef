// Runs jobs on the engine, and keeps the open ones so that they can be aborted by name.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_set>

#include "engine/engine.h"
#include "server/http/message.h"
#include "server/job.h"
#include "server/server.h"

namespace sapwood {

// Safe to use from many threads. It must outlive the responses that it makes.
class Dispatcher {
 public:
  using Clock = std::chrono::steady_clock;

  Dispatcher(Engine& engine, const ServerOptions& options) : engine_(engine), options_(options) {}

  // Fails before any byte is sent, or not at all. Destroying the response aborts the job.
  Result<HttpResponse> start(Job job, std::unique_ptr<ReplyWriter> writer, const Wake& wake);

  // Aborts the jobs, prompts and choices that have exactly this name, or with no name all of them.
  void abort(std::optional<std::string_view> name);

  // When a job last took a chunk from the engine.
  Clock::time_point last_output() const { return last_output_; }

 private:
  class OpenJob;

  Engine& engine_;
  const ServerOptions& options_;
  std::atomic<Clock::time_point> last_output_;
  std::mutex mutex_;
  std::unordered_set<const OpenJob*> open_jobs_;
};

// `prefix` and 32 random hexadecimal digits.
std::string random_id(std::string_view prefix);

}  // namespace sapwood
