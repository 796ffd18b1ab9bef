#include "engine/loop.h"

#include <utility>

#include "engine/tiers/tiered_cache.h"
#include "engine/timeline.h"
#include "exec/adapters/device_adapters.h"

namespace sapwood {

Loop::Loop(Mailbox& mailbox, Scheduler& scheduler, Executor& executor, bool on_host,
           TieredCache* tiers)
    : mailbox_(mailbox),
      scheduler_(scheduler),
      executor_(&executor),
      on_host_(on_host),
      tiers_(tiers),
      throughput_(executor.cache_tokens()) {}

void Loop::run() {
  trace::name_this_thread("engine");
  while (!(closed_ && idle())) {
    if ((idle() || is_held()) && !is_behind()) {
      start_transfers();
      mailbox_.wait_for_mail();
      throughput_.restart();
    }
    read_mail();
    if (is_held()) {
      deliver_progress();
      if (is_behind()) {
        run_empty_step();
      }
      continue;
    }
    // A device computes the next step while this thread turns the last one into text. On a host,
    // launching is computing, so finished tokens go first.
    if (on_host_) {
      deliver_progress();
    }
    launch_steps();
    deliver_progress();
    start_transfers();
    if (masks_.empty()) {
      complete_step();
    } else {
      send_masks();
    }
  }
  while (lockstep_ && lockstep_->is_still_needed()) {
    run_empty_step();
  }
  collect_empty_step();
  if (tiers_ != nullptr) {
    tiers_->drain(scheduler_);
  }
}

bool Loop::idle() const {
  return outlets_.empty() && scheduler_.idle() && !chore_;
}

void Loop::set_executor(Executor* executor) {
  executor_ = executor;
  publish_load();
}

void Loop::read_mail() {
  const trace::Span span("read mail");
  Mail mail = mailbox_.take();
  if (tiers_ != nullptr) {
    tiers_->inform(scheduler_);
  }
  for (Submission& submission : mail.submissions) {
    submit(std::move(submission));
  }
  for (const RequestId id : mail.aborts) {
    abort(id);
  }
  pause(mail.closed ? Pause::kNone : mail.pause);
  for (std::promise<bool>& flush : mail.flushes) {
    const bool flushed = scheduler_.flush_cache();
    publish_load();
    flush.set_value(flushed);
  }
  if (mail.closed && !std::exchange(closed_, true)) {
    for (const auto& [id, outlet] : outlets_) {
      abort(RequestId(id));
    }
  }
  if (mail.chore) {
    chore_ = std::move(mail.chore);
  }
  if (chore_ && (scheduler_.idle() || is_held())) {
    do_chore();
  }
}

void Loop::submit(Submission submission) {
  if (const std::optional<Room>& room = submission.outlet->room) {
    tiers_->enter_room(scheduler_, submission.request.id, *room);
  }
  timeline::submitted(submission.request);
  outlets_.emplace(submission.request.id.value, std::move(submission.outlet));
  if (const RequestId id = submission.request.id; chore_) {
    behind_chore_.emplace(id, std::move(submission.request));
  } else {
    scheduler_.submit(std::move(submission.request));
  }
}

void Loop::abort(RequestId id) {
  if (auto behind = behind_chore_.extract(id)) {
    scheduler_.submit(std::move(behind.mapped()));  // which reports its end
  }
  scheduler_.abort(id);
}

void Loop::do_chore() {
  using Muster = Lockstep::Muster;
  const Muster muster = lockstep_ ? lockstep_->muster() : Muster::kComplete;
  awaits_groups_ = muster == Muster::kIncomplete;
  if (awaits_groups_) {
    return;
  }
  while (muster == Muster::kComplete && is_behind()) {
    run_empty_step();
  }
  collect_empty_step();
  deliver_progress();
  Status outcome = muster == Muster::kComplete ? chore_->work(*this) : shutting_down();
  for (auto& [id, request] : std::exchange(behind_chore_, {})) {
    scheduler_.submit(std::move(request));
  }
  publish_load();
  chore_->outcome.set_value(std::move(outcome));
  chore_.reset();
}

void Loop::pause(Pause wanted) {
  while (wanted != Pause::kNone && scheduler_.steps_in_flight() > 0) {
    complete_step();
  }
  if (wanted == Pause::kRetract) {
    scheduler_.retract_all();
  }
  pause_ = wanted;
}

void Loop::launch_steps() {
  const auto schedule = [this] {
    const trace::Span span("schedule");
    return scheduler_.plan();
  };
  while (const std::optional<StepPlan> plan = schedule()) {
    launch_step(*plan);
    if (!masks_.empty()) {
      return;
    }
  }
}

void Loop::launch_step(const StepPlan& plan) {
  const trace::Span span("launch");
  collect_empty_step();
  timeline::launched(plan);
  publish_load();
  supply_rows(plan);
  if (lockstep_) {
    lockstep_->count_step();
  }
  masks_ = executor_->launch(plan);
  throughput_.count(plan);
  if (!masks_.empty()) {
    for (const StepRow& row : plan.rows) {
      if (row.masked) {
        masked_rows_.push_back({row.request});
      }
    }
  }
}

// Brings the device what the plan only names: pictures, pages from the host, and adapters.
void Loop::supply_rows(const StepPlan& plan) {
  for (const StepRow& row : plan.rows) {
    const auto found = row.token_count > 0 ? outlets_.find(row.request.value) : outlets_.end();
    if (found != outlets_.end()) {
      found->second->leave_queue();
      if (!found->second->pictures.empty()) {
        executor_->attach(row.request, found->second->pictures);
      }
    }
  }
  if (tiers_ != nullptr) {
    tiers_->prepare(scheduler_, plan);
  }
  if (DeviceAdapters* adapters = executor_->adapters()) {
    adapters->prepare(plan, [this](RequestId id) { return outlets_.at(id.value)->adapter.get(); });
  }
}

// Lends this group's ranks to the tokens of the others. No step of its own may be in flight. The
// newest stays uncollected, or the others could not launch their next until it had ended.
void Loop::run_empty_step() {
  lockstep_->count_step();
  executor_->launch(StepPlan());
  if (std::exchange(has_empty_step_, true)) {
    executor_->collect();
  }
}

void Loop::collect_empty_step() {
  if (std::exchange(has_empty_step_, false)) {
    executor_->collect();
  }
}

void Loop::start_transfers() {
  if (tiers_ != nullptr) {
    tiers_->start_transfers(scheduler_);
  }
}

// A mask follows from the token of the step before. That step ends as this one's forward pass
// begins, so the device has work for as long as the pass outlasts the matchers.
void Loop::send_masks() {
  const trace::Span span("masks");
  while (scheduler_.steps_in_flight() > 1) {
    complete_step();
  }
  take_progress();
  for (MaskedRow& row : masked_rows_) {
    const auto found = outlets_.find(row.request.value);
    row.matcher = found == outlets_.end() ? nullptr : found->second->matcher.get();
  }
  const std::vector<DraftedToken> trees = executor_->masked_trees();
  for (const RequestId id : mask_workers_.fill(masked_rows_, trees, std::exchange(masks_, {}))) {
    scheduler_.abort(id);
  }
  masked_rows_.clear();
  executor_->resume();
}

void Loop::complete_step() {
  if (scheduler_.steps_in_flight() == 0) {
    if (is_behind()) {
      run_empty_step();
    } else if (!scheduler_.idle()) {  // all its requests wait for storage or a peer
      SAPWOOD_CHECK(scheduler_.transfers_in_flight() > 0);
      publish_load(/*awaits_pages=*/true);
      mailbox_.wait_for_mail(TieredCache::deadline(scheduler_));
    }
    return;
  }
  const trace::Span span("collect");
  StepResult result = executor_->collect();
  timeline::completed(result, scheduler_);
  throughput_.count(result);
  scheduler_.complete(std::move(result));
  publish_load();
  throughput_.write_if_due(scheduler_);
}

// Matchers see only confirmed tokens, so a retraction leaves them as they should be.
void Loop::take_progress() {
  for (Progress& progress : scheduler_.take_progress()) {
    const auto found = outlets_.find(progress.id.value);
    if (found != outlets_.end() && found->second->matcher) {
      std::unique_ptr<Matcher>& matcher = found->second->matcher;
      progress.finish ? matcher.reset() : matcher->append(progress.tokens);
    }
    undelivered_.push_back(std::move(progress));
  }
}

// The load is published first, so that a client that has seen its request end never finds it there.
void Loop::deliver_progress() {
  const trace::Span span("deliver");
  publish_load();
  take_progress();
  for (Progress& progress : undelivered_) {
    const RequestId id = progress.id;
    const auto found = outlets_.find(id.value);
    if (found == outlets_.end()) {
      continue;  // it has met a stop string
    }
    Outlet& outlet = *found->second;
    const bool scheduler_finished = progress.finish.has_value();
    Chunk chunk = outlet.transcriber.transcribe(std::move(progress));
    chunk.queue_seconds = outlet.queue_seconds.value_or(0);
    chunk.weight_version = weight_version_;
    const bool finished = chunk.finish.has_value();
    if (finished && !scheduler_finished) {
      scheduler_.stop(id);
      publish_load();
    }
    if (finished && outlet.room) {
      tiers_->leave_room(id, *chunk.finish);
    }
    timeline::delivered(id, chunk);
    outlet.sink(std::move(chunk));
    if (finished) {
      outlets_.erase(found);
    }
  }
  undelivered_.clear();
}

void Loop::publish_load(bool awaits_pages) {
  const SchedulerLoad load = scheduler_.load();
  mailbox_.publish(
      {.running_requests = load.running_requests,
       .waiting_requests = load.waiting_requests + static_cast<int>(behind_chore_.size()),
       .used_tokens = load.used_tokens,
       .cached_tokens = load.cached_tokens,
       .host_used_tokens = load.host.used_tokens,
       .host_total_tokens = load.host.total_tokens,
       .pause = pause_,
       .is_released = executor_ == nullptr,
       .awaits_pages = awaits_pages});
}

}  // namespace sapwood
