#include "layers/turns.h"

#include <utility>

#include "ops/backend.h"

namespace sapwood {

Turns::~Turns() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

void Turns::run(const Half& half) {
  std::unique_lock lock(mutex_);
  half_ = &half;
  computing_ = 0;
  is_done_ = {false, false};
  lock.unlock();
  half(0);
  await_comm();
  lock.lock();
  finish(0);
  changed_.wait(lock, [this] { return is_done_[1]; });
}

void Turns::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_closed_ || (computing_ == 1 && !is_done_[1]); });
    if (is_closed_) {
      return;
    }
    lock.unlock();
    (*half_)(1);
    await_comm();
    lock.lock();
    finish(1);
  }
}

void Turns::finish(int half) {
  is_done_[half] = true;
  computing_ = 1 - half;
  changed_.notify_all();
}

// The other half awaits this one's traffic before it gives the turn back.
void Turns::step_aside(const std::function<void()>& communicate) {
  await_comm();
  std::unique_lock lock(mutex_);
  const int own = computing_;
  if (is_done_[1 - own]) {
    communicate();
    return;
  }
  if (device_ != nullptr) {
    rejoin_ = device_->aside(communicate);
  }
  computing_ = 1 - own;
  is_communicating_ = device_ == nullptr;
  changed_.notify_all();
  if (is_communicating_) {
    lock.unlock();
    communicate();
    lock.lock();
    is_communicating_ = false;
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return computing_ == own; });
}

void Turns::await_comm() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !is_communicating_; });
  if (rejoin_) {
    std::exchange(rejoin_, nullptr)();
  }
}

}  // namespace sapwood
