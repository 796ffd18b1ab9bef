#include "engine/lockstep.h"

#include <algorithm>
#include <utility>

namespace sapwood {

Lockstep::Member::Member(Lockstep& lockstep, Mailbox& mailbox) : all_(lockstep), mailbox_(mailbox) {
  const std::scoped_lock lock(all_.mutex_);
  all_.members_.push_back(this);
  if (all_.is_closed_) {
    mailbox_.close();
  }
}

Lockstep::Member::~Member() {
  const std::scoped_lock lock(all_.mutex_);
  std::erase(all_.members_, this);
}

void Lockstep::Member::count_step() {
  const std::scoped_lock lock(all_.mutex_);
  if (++steps_ <= all_.steps_) {
    return;
  }
  all_.steps_ = steps_;
  for (Member* member : all_.members_) {
    if (member != this) {
      member->mailbox_.wake();
    }
  }
  all_.changed_.notify_all();
}

bool Lockstep::Member::is_behind() const {
  const std::scoped_lock lock(all_.mutex_);
  return steps_ < all_.steps_;
}

bool Lockstep::Member::is_still_needed() {
  std::unique_lock lock(all_.mutex_);
  has_ended_ = true;
  if (!std::exchange(all_.is_closed_, true)) {
    for (Member* member : all_.members_) {
      member->mailbox_.close();
    }
  }
  all_.changed_.notify_all();
  all_.changed_.wait(lock, [this] {
    return steps_ < all_.steps_ || std::ranges::all_of(all_.members_, &Member::has_ended_);
  });
  return steps_ < all_.steps_;
}

}  // namespace sapwood
