#include "server/api/background.h"

#include <utility>

namespace sapwood {

Status BackgroundJobs::start(const std::string& id, Job job, std::unique_ptr<ReplyWriter> writer) {
  Result<HttpResponse> response =
      dispatcher_.start(std::move(job), std::move(writer), [this, id] { note_end(id); });
  if (!response) {
    return response.error();
  }
  if (response->postponed) {
    return Error{.message = "generation is paused", .kind = ErrorKind::kUnavailable};
  }
  const std::lock_guard lock(jobs_mutex_);
  jobs_.emplace(id, std::move(response->source));
  note_end(id);  // in case it has ended, and been looked for, already
  return Ok{};
}

void BackgroundJobs::settle() {
  const std::lock_guard lock(jobs_mutex_);
  std::vector<std::string> ended;
  {
    const std::lock_guard ended_lock(ended_mutex_);
    ended.swap(ended_);
  }
  for (const std::string& id : ended) {
    std::string dropped;
    if (const auto job = jobs_.find(id); job != jobs_.end() && job->second->produce(dropped)) {
      jobs_.erase(job);
    }
  }
}

bool BackgroundJobs::cancel(const std::string& id) {
  const std::lock_guard lock(jobs_mutex_);
  return jobs_.erase(id) > 0;
}

void BackgroundJobs::note_end(const std::string& id) {
  const std::lock_guard lock(ended_mutex_);
  ended_.push_back(id);
}

}  // namespace sapwood
