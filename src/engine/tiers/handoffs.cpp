// The part of the tiered cache that deals with the other server of a disaggregated pair.
#include <utility>

#include "base/log.h"
#include "engine/tiers/tier_commons.h"
#include "engine/tiers/tiered_cache.h"

namespace sapwood {

int TieredCache::open_rooms() const {
  if (sender_) {
    return sender_->open_rooms(&*supplier_) + (has_made_sender_ ? sender_->open_rooms(nullptr) : 0);
  }
  return receiver_ ? receiver_->open_rooms() : 0;
}

void TieredCache::enter_room(Scheduler& scheduler, RequestId request, const Room& room) {
  rooms_[request] = room;
  scheduler.announce(request, role_);
}

// A prefill request's room is needed until its last offer.
void TieredCache::leave_room(RequestId request, Finish& finish) {
  if (auto failure = failures_.extract(request)) {
    finish.failure = std::move(failure.mapped());
  }
  if (receiver_ && rooms_.erase(request) > 0) {
    receiver_->cancel(request);
  }
}

void TieredCache::meet_peers(const TierOptions& options) {
  const PeerOptions& own = options.peer;
  const peer::Link link{host_, result_poster()};
  // The server of a pair never changes its weights.
  const peer::Terms terms{own.secret, peer::Seconds(own.timeout_seconds), fingerprint_,
                          own.transport == PeerOptions::Transport::kNixl ? own.nixl_library : ""};
  if (role_ == Handoff::kPrefill) {
    supplier_.emplace(link, terms);
    sender_ = options.commons->sender.share([&] {
      auto sender = std::make_shared<peer::Sender>(terms, own.host, own.port);
      log_info("decode servers may claim their rooms at {}:{}", own.host, own.port);
      has_made_sender_ = true;
      return sender;
    });
  } else if (role_ == Handoff::kDecode) {
    receiver_.emplace(link, terms, [this](RequestId request, const std::string& failure) {
      post([&](News& news) { news.failures[request] = failure; });
    });
  }
}

void TieredCache::start_handoff(Transfer transfer) {
  const auto room = rooms_.find(transfer.request);
  if (room == rooms_.end()) {  // the request has ended
    result_poster()({transfer.id, std::vector<bool>(transfer.pages.size())});
  } else if (receiver_) {
    receiver_->receive(room->second, std::move(transfer));
  } else {
    const int64_t number = room->second.number;
    if (transfer.is_last) {
      rooms_.erase(room);
    }
    mover_->after_backups(
        [this, number, offer = std::move(transfer)] { sender_->offer(*supplier_, number, offer); });
  }
}

}  // namespace sapwood
