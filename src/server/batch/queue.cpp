#include "server/batch/queue.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "server/api/routes.h"

namespace sapwood {
namespace {

// Each holds two open files, and some bytes for each of its requests.
constexpr size_t kMaxActiveBatches = 16;

// A cancellation may come at any time, and outranks what the thread was about to do.
void advance_to(BatchRecord& batch, BatchStatus next) {
  if (batch.status != BatchStatus::kCancelling && batch.status != next) {
    batch.enter(next);
  }
}

}  // namespace

BatchQueue::BatchQueue(Service& service, Storage& storage)
    : storage_(storage), model_name_(service.model_name), runner_(service) {
  for (const BatchRecord& batch : storage.batches({}).records) {
    if (!batch.is_final()) {
      post(batch.id);
    }
  }
  thread_ = std::thread([this] { run(); });
}

Result<BatchRecord> BatchQueue::create(BatchRecord batch) {
  batch.model = model_name_;
  batch.enter(BatchStatus::kValidating);
  Result<BatchRecord> added = storage_.add_batch(std::move(batch));
  if (added) {
    post(added->id);
  }
  return added;
}

Result<BatchRecord> BatchQueue::cancel(std::string_view id) {
  Result<BatchRecord> found = storage_.batch(id);
  if (!found) {
    return found;
  }
  BatchRecord batch = storage_.update_batch(found->id, [](BatchRecord& record) {
    if (record.status <= BatchStatus::kInProgress) {
      record.enter(BatchStatus::kCancelling);
    }
  });
  if (batch.status == BatchStatus::kCancelling) {
    post(batch.id);
  } else if (batch.status != BatchStatus::kCancelled) {
    return invalid("the batch cannot be cancelled: its status is {}", status_name(batch.status));
  }
  return batch;
}

void BatchQueue::stop() {
  if (!is_stopping_.exchange(true)) {
    runner_.interrupt();
    thread_.join();
  }
}

void BatchQueue::post(const std::string& id) {
  const std::lock_guard lock(mutex_);
  mail_.push_back(id);
  runner_.interrupt();
}

void BatchQueue::run() {
  pthread_setname_np(pthread_self(), "batches");
  while (!is_stopping_) {
    runner_.advance();
    read_mail();
    for (auto entry = active_.begin(); entry != active_.end();) {
      attend(std::string((entry++)->first), &BatchQueue::check);
    }
    while (!waiting_.empty() && active_.size() < kMaxActiveBatches && !is_stopping_) {
      attend(waiting_.extract(waiting_.begin()).value(), &BatchQueue::begin);
    }
  }
  while (!active_.empty()) {
    retire(active_.begin()->first);
  }
}

void BatchQueue::read_mail() {
  std::unique_lock lock(mutex_);
  const std::vector<std::string> ids = std::exchange(mail_, {});
  lock.unlock();
  for (const std::string& id : ids) {
    const BatchRecord batch = *storage_.batch(id);
    if (batch.is_final() || active_.contains(id)) {
      continue;
    }
    waiting_.erase(id);
    if (batch.status == BatchStatus::kCancelling) {
      attend(id, &BatchQueue::begin);  // which ends it, without waiting for a place
    } else {
      waiting_.insert(id);
    }
  }
}

// A failure of the server's own is not written down, so the batch keeps its answers and goes on
// once the cause is mended.
void BatchQueue::attend(const std::string& id, void (BatchQueue::*step)(const std::string&)) {
  try {
    (this->*step)(id);
  } catch (const std::runtime_error& error) {
    log_error("{} cannot go on: {}", id, error.what());
    retire(id);
    storage_.note_batch(id, [&error](BatchRecord& batch) {
      batch.enter(BatchStatus::kFailed);
      batch.problems = {{.code = "server_error",
                         .message = sapwood::format("{}; the batch is tried again when the server "
                                                    "next starts",
                                                    error.what())}};
    });
  }
}

void BatchQueue::begin(const std::string& id) {
  BatchRecord batch = *storage_.batch(id);
  if (batch.status == BatchStatus::kValidating) {
    const InputSurvey survey = survey_input(storage_.input_path(id), batch.endpoint);
    batch = storage_.update_batch(id, [&survey](BatchRecord& record) {
      record.problems = survey.problems;
      record.counts.total = survey.problems.empty() ? survey.requests : 0;
      advance_to(record, survey.problems.empty() ? BatchStatus::kInProgress : BatchStatus::kFailed);
    });
  }
  if (batch.is_final()) {
    return;
  }
  if (batch.status == BatchStatus::kInProgress && batch.model != model_name_) {
    throw std::runtime_error(
        sapwood::format("it is for the model '{}', not '{}'", batch.model, model_name_));
  }
  auto work = std::make_unique<BatchWork>(storage_.input_path(id), batch.endpoint,
                                          storage_.journal_path(id), id, batch.counts.total);
  log_info("{} has {} requests, of which {} are answered", id, batch.counts.total,
           work->journal.counts().answered());
  runner_.add(*work);
  active_.emplace(id, std::move(work));
  check(id);
}

void BatchQueue::check(const std::string& id) {
  const BatchWork& work = *active_.at(id);
  if (!work.failure.empty()) {
    throw std::runtime_error(work.failure);
  }
  const BatchRecord batch = storage_.note_batch(
      id, [&work](BatchRecord& record) { record.counts = work.journal.counts(); });
  if (work.is_done() || batch.status == BatchStatus::kCancelling) {
    runner_.remove(work);
    finish(id, work.journal);
    retire(id);
  }
}

// Finalizing is only noted, since a batch whose journal is whole comes here again by itself.
void BatchQueue::finish(const std::string& id, const Journal& journal) {
  BatchRecord batch = storage_.note_batch(
      id, [](BatchRecord& record) { advance_to(record, BatchStatus::kFinalizing); });
  const auto add_result = [&](std::string_view kind, Journal::Rows rows, int64_t count) {
    const auto write = [&](const std::string& path) { return journal.write_rows(rows, path); };
    return count == 0 ? "" : storage_.add_result(batch, kind, write);
  };
  batch.output_file_id = add_result("output", Journal::Rows::kCompleted, batch.counts.completed);
  batch.error_file_id = add_result("error", Journal::Rows::kFailed, batch.counts.failed);
  const bool is_cancelled = batch.status == BatchStatus::kCancelling;
  batch.enter(is_cancelled ? BatchStatus::kCancelled : BatchStatus::kCompleted);
  storage_.update_batch(id, [&batch](BatchRecord& record) { record = batch; });
  log_info("{} is {}: {} requests succeeded and {} failed", id, status_name(batch.status),
           batch.counts.completed, batch.counts.failed);
}

void BatchQueue::retire(const std::string& id) {
  if (const auto found = active_.find(id); found != active_.end()) {
    runner_.remove(*found->second);
    active_.erase(found);
  }
}

}  // namespace sapwood
