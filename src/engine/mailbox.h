// All that the engine's thread shares with other threads: what they ask of it, and its load.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.h"
#include "engine/engine.h"
#include "engine/requests/outlet.h"

namespace sapwood {

class Loop;

struct Submission {
  Request request;
  std::unique_ptr<Outlet> outlet;
  std::vector<uint8_t> token_types{};  // as in Generation
};

// Work for the engine's thread that no step may overlap.
struct Chore {
  std::function<Status(Loop&)> work;
  std::promise<Status> outcome{};
};

// To be handled in the order of its members, so that an abort finds its request.
struct Mail {
  std::vector<Submission> submissions;
  std::vector<RequestId> aborts;
  Pause pause = Pause::kNone;               // stays as it is from one mail to the next
  std::vector<std::promise<bool>> flushes;  // each is told whether the cache was emptied
  std::optional<Chore> chore{};
  bool closed = false;
};

// The answer to what comes too late.
Error shutting_down();

class Mailbox {
 public:
  explicit Mailbox(int max_queued_requests) : max_queued_requests_(max_queued_requests) {}

  // For other threads.
  Status submit(std::vector<Submission> submissions);  // all or none
  void abort(RequestId id);
  void set_pause(Pause pause);
  bool flush_cache();
  // Waits until the earlier requests have ended or are held, and the work is done. Later requests
  // wait too. One thread at a time may call it.
  Status perform(std::function<Status(Loop&)> work);
  void wake();  // for news that is not mail
  void close();
  EngineLoad load() const;

  // For the engine's thread.
  void wait_for_mail(std::optional<std::chrono::steady_clock::time_point> deadline = {});
  Mail take();
  void publish(const EngineLoad& load);  // of all that has been taken

 private:
  const int max_queued_requests_;
  mutable std::mutex mutex_;
  std::condition_variable posted_;
  Mail mail_;
  bool woken_ = false;
  EngineLoad load_;  // submissions count as waiting from the moment they are posted
};

}  // namespace sapwood
