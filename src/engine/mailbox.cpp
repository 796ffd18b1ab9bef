#include "engine/mailbox.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace sapwood {

Error shutting_down() {
  return {.message = "the engine is shutting down", .kind = ErrorKind::kUnavailable};
}

Status Mailbox::submit(std::vector<Submission> submissions) {
  const std::scoped_lock lock(mutex_);
  if (mail_.closed) {
    return shutting_down();
  }
  if (std::ssize(submissions) > max_queued_requests_ - load_.waiting_requests) {
    return Error{.message = format("the queue is full: it holds at most {} requests, and has {}",
                                   max_queued_requests_, load_.waiting_requests),
                 .kind = ErrorKind::kUnavailable};
  }
  for (Submission& submission : submissions) {
    mail_.submissions.push_back(std::move(submission));
    ++load_.waiting_requests;
  }
  posted_.notify_one();
  return Ok{};
}

void Mailbox::abort(RequestId id) {
  const std::scoped_lock lock(mutex_);
  mail_.aborts.push_back(id);
  posted_.notify_one();
}

void Mailbox::set_pause(Pause pause) {
  const std::scoped_lock lock(mutex_);
  mail_.pause = pause == Pause::kNone ? pause : std::max(pause, mail_.pause);
  posted_.notify_one();
}

bool Mailbox::flush_cache() {
  std::unique_lock lock(mutex_);
  if (mail_.closed || load_.running_requests > 0 ||
      (load_.waiting_requests > 0 && load_.pause == Pause::kNone)) {
    return false;
  }
  std::future<bool> flushed = mail_.flushes.emplace_back().get_future();
  posted_.notify_one();
  lock.unlock();
  return flushed.get();
}

Status Mailbox::perform(std::function<Status(Loop&)> work) {
  std::unique_lock lock(mutex_);
  if (mail_.closed) {
    return shutting_down();
  }
  SAPWOOD_CHECK(!mail_.chore);
  std::future<Status> outcome = mail_.chore.emplace(Chore{std::move(work)}).outcome.get_future();
  posted_.notify_one();
  lock.unlock();
  return outcome.get();
}

void Mailbox::wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  posted_.notify_one();
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_);
  mail_.closed = true;
  posted_.notify_one();
}

EngineLoad Mailbox::load() const {
  const std::scoped_lock lock(mutex_);
  return load_;
}

void Mailbox::wait_for_mail(std::optional<std::chrono::steady_clock::time_point> deadline) {
  std::unique_lock lock(mutex_);
  const auto has_mail = [this] {
    return woken_ || mail_.closed || !mail_.submissions.empty() || !mail_.aborts.empty() ||
           !mail_.flushes.empty() || mail_.chore || mail_.pause != load_.pause;
  };
  if (deadline) {
    posted_.wait_until(lock, *deadline, has_mail);
  } else {
    posted_.wait(lock, has_mail);
  }
}

Mail Mailbox::take() {
  const std::scoped_lock lock(mutex_);
  woken_ = false;
  load_.pause = std::min(load_.pause, mail_.pause);
  return std::exchange(mail_, Mail{.pause = mail_.pause, .closed = mail_.closed});
}

void Mailbox::publish(const EngineLoad& load) {
  const std::scoped_lock lock(mutex_);
  load_ = load;
  load_.waiting_requests += static_cast<int>(mail_.submissions.size());
}

}  // namespace sapwood
