// The decode side. It claims a request's room at its prefill server, and takes the pages straight
// into the host pool, over several connections if they are many.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <span>
#include <string>
#include <utility>

#include "tiers/peer/link.h"

namespace sapwood::peer {

// Used by one thread, except for `open_rooms`.
class Receiver {
 public:
  // A request fails if its peer is out of reach, refuses, dies or takes too long. That is reported
  // on another thread, before the transfer's end.
  using OnFailure = std::function<void(RequestId, const std::string& reason)>;
  Receiver(Link link, OnFailure on_failure)
      : link_(std::move(link)), on_failure_(std::move(on_failure)) {}
  ~Receiver();

  void receive(const Room& room, Transfer transfer);
  void cancel(RequestId request);
  int open_rooms() const { return open_rooms_; }

 private:
  struct Session {
    void cut();

    Room room;
    Transfer transfer;
    std::deque<Channel> channels;
    std::atomic<bool> is_cancelled = false;
    std::future<void> done;  // last, so that its thread ends first
  };

  void run(Session& session);
  Status receive_share(Session& session, int share, const Digest& fingerprint,
                       std::span<uint8_t> arrived) const;

  Link link_;
  OnFailure on_failure_;
  std::atomic<int> open_rooms_ = 0;
  std::list<Session> sessions_;
};

}  // namespace sapwood::peer
