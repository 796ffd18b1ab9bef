// Keeps the jobs of responses that run with no client attached.
//
// It needs no thread. A job's chunks gather in its inbox, and nobody can see its response except by
// asking, so each request about responses first settles the jobs that have ended.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/dispatcher.h"

namespace sapwood {

// Safe to use from many threads.
class BackgroundJobs {
 public:
  explicit BackgroundJobs(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  // The job must not be streamed. What the writer writes is dropped.
  Status start(const std::string& id, Job job, std::unique_ptr<ReplyWriter> writer);

  // Runs the writers of the jobs that have ended.
  void settle();

  // Aborts the job, whose writer then never runs. False if there is no such job, or no longer.
  bool cancel(const std::string& id);

 private:
  void note_end(const std::string& id);

  Dispatcher& dispatcher_;
  std::mutex ended_mutex_;  // the engine's thread takes only this one
  std::vector<std::string> ended_;
  std::mutex jobs_mutex_;
  std::unordered_map<std::string, std::unique_ptr<BodySource>> jobs_;
};

}  // namespace sapwood
