#include "engine/replicas/lockstep.h"

#include <algorithm>
#include <utility>

namespace sapwood {

// No poll can close before all have read the outcome of the last.
std::optional<std::string> Lockstep::vote(std::optional<std::string> objection) {
  std::unique_lock lock(mutex_);
  if (!objection_) {
    objection_ = std::move(objection);
  }
  const int64_t poll = votes_++ / groups_;
  if (votes_ % groups_ == 0) {
    outcome_ = std::exchange(objection_, std::nullopt);
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return votes_ / groups_ > poll; });
  return outcome_;
}

void Lockstep::Member::wake_others() const {
  for (Member* member : all_.members_) {
    if (member != this) {
      member->mailbox_.wake();
    }
  }
}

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
  wake_others();
  all_.changed_.notify_all();
}

bool Lockstep::Member::is_behind() const {
  const std::scoped_lock lock(all_.mutex_);
  return steps_ < all_.steps_;
}

Lockstep::Muster Lockstep::Member::muster() {
  const std::scoped_lock lock(all_.mutex_);
  if (!std::exchange(is_mustered_, true)) {
    ++musters_;
    wake_others();
  }
  const auto has_come = [this](const Member* member) { return member->musters_ >= musters_; };
  const auto never_comes = [&](const Member* member) {
    return member->has_ended_ && !has_come(member);
  };
  const Muster state = std::ranges::count_if(all_.members_, has_come) == all_.groups_
                           ? Muster::kComplete
                       : std::ranges::any_of(all_.members_, never_comes) ? Muster::kFailed
                                                                         : Muster::kIncomplete;
  is_mustered_ = state == Muster::kIncomplete;
  return state;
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
