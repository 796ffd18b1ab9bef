// The prefill side. It keeps each request's offered pages in a room, and sends those that a decode
// server claims, each as soon as it is there. Offers and claims may come in either order.
#pragma once

#include <chrono>
#include <condition_variable>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "tiers/peer/link.h"

namespace sapwood::peer {

class Sender {
 public:
  // Throws a StartupError.
  Sender(Link link, const std::string& host, int port);
  // Ends every offer.
  ~Sender();

  // An offer ends once its room has been claimed and served, or has waited too long.
  void offer(int64_t room, Transfer transfer);
  // Ends the offers that no connection is serving.
  void withdraw();
  int open_rooms() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Offered {
    PageId page;
    std::shared_ptr<const Fingerprint> fingerprint;
  };

  struct Stock {
    std::vector<Transfer> offers;
    std::map<Wanted, Offered> pages;
    bool is_complete = false;  // no more will be offered
    int serving = 0;           // connections
    int served = 0;
    int expected = 1;
    Clock::time_point touched = Clock::now();
  };

  struct Visit {
    explicit Visit(store::Descriptor accepted) : channel(std::move(accepted)) {}

    Channel channel;
    std::future<void> done;
  };

  void listen(const std::stop_token& stop);
  void serve(Channel& channel);
  bool send_page(const Channel& channel, Stock& room, const Wanted& wanted,
                 const Fingerprint& fingerprint);
  void tidy(bool withdraws);

  Link link_;
  store::Descriptor listener_;
  mutable std::mutex mutex_;
  std::condition_variable offered_;
  std::map<int64_t, Stock> rooms_;
  std::jthread thread_;
};

}  // namespace sapwood::peer
