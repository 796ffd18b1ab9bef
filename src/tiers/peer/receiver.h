// The decode side. It claims a request's room at its prefill server, and takes the pages straight
// into the host pool, over several connections if they are many.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tiers/peer/link.h"
#include "tiers/peer/remote_memory.h"

namespace sapwood::peer {

// Used by one thread, except for `open_rooms`.
class Receiver {
 public:
  // A request fails if its peer is out of reach, refuses, dies or takes too long. That is reported
  // as a rule on another thread, before the transfer's end.
  using OnFailure = std::function<void(RequestId, const std::string& reason)>;
  // Throws a StartupError.
  Receiver(Link link, Terms terms, OnFailure on_failure);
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

  // The pages of a session that one connection takes.
  struct Share {
    Channel& channel;
    std::vector<size_t> places;  // in the transfer
    std::vector<StorePage> pages;
    std::span<uint8_t> arrived;  // by place
  };

  void run(Session& session);
  void end(const Session& session, std::span<const uint8_t> arrived,
           const std::optional<Error>& error);
  Status greet(Channel& channel, const Room& room, const Digest& fingerprint);
  Status receive_share(Session& session, int index, const Digest& fingerprint,
                       std::span<uint8_t> arrived);
  Status take_pages(const Share& share) const;
  Status read_pages(const Share& share, const Room& room);
  Status ask_again(const Share& share) const;
  Version version_for(const Room& room);
  void avoid_nixl(const Room& room, const Error& error);
  Error silence() const;

  Link link_;
  Terms terms_;
  std::optional<PoolReader> reader_;  // for NIXL
  std::mutex mutex_;                  // for the next
  // By prefill server: until when its pages come through the connections, as NIXL has failed.
  std::map<std::pair<std::string, int>, std::chrono::steady_clock::time_point> avoided_;
  OnFailure on_failure_;
  std::atomic<int> open_rooms_ = 0;
  std::list<Session> sessions_;
};

}  // namespace sapwood::peer
