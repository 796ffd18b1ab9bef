// Runs jobs on the engine, and keeps the open ones so that they can be aborted by name.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "engine/engine.h"
#include "server/http/message.h"
#include "server/job.h"
#include "server/metrics.h"
#include "server/server.h"

namespace sapwood {

enum class Lane : uint8_t {
  kInteractive,
  kBatch,  // has the lowest priority, so others displace it; only its owner aborts it
  kProbe,  // of health: passes a pause, and is not counted
};

// Safe to use from many threads. It must outlive the responses that it makes.
class Dispatcher {
 public:
  using Clock = std::chrono::steady_clock;

  Dispatcher(Engine& engine, const ServerOptions& options) : engine_(engine), options_(options) {}

  // Fails before any byte is sent, or not at all. Destroying the response aborts the job. During
  // a pause the response is a postponed one.
  Result<HttpResponse> start(Job job, std::unique_ptr<ReplyWriter> writer, const Wake& wake,
                             Lane lane = Lane::kInteractive);

  // Aborts the jobs, prompts and choices that have exactly this name, or with no name all of them.
  void abort(std::optional<std::string_view> name);

  // Starts no job until `resume`. The open ones stand still in the engine, or with kNone are
  // aborted.
  void pause(Pause pause);
  void resume();
  bool is_paused() const { return is_paused_; }

  int open_batch_choices() const { return open_batch_choices_; }
  Metrics& metrics() const { return *metrics_; }

 private:
  class OpenJob;
  class Postponement;

  Engine& engine_;
  const ServerOptions& options_;
  const std::shared_ptr<Metrics> metrics_ = std::make_shared<Metrics>();
  std::mutex mutex_;
  std::unordered_set<OpenJob*> open_jobs_;
  std::set<std::pair<std::string_view, OpenJob*>> by_name_;  // by its id, and by its prompts' names
  std::list<Wake> postponed_;                                // oldest first
  // These change under the mutex.
  std::atomic<bool> is_paused_ = false;
  std::atomic<int> open_batch_choices_ = 0;
};

}  // namespace sapwood
