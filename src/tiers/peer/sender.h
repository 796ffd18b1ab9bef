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
#include <set>
#include <thread>
#include <vector>

#include "tiers/peer/link.h"
#include "tiers/peer/remote_memory.h"

namespace sapwood::peer {

// A replica that makes offers.
struct Supplier {
  // Throws a StartupError.
  Supplier(Link own_link, const Terms& terms);

  Link link;
  std::optional<ExposedPool> exposed;  // for NIXL
};

// Serves all replicas of a server, and is safe to use from their threads.
class Sender {
 public:
  // Throws a StartupError.
  Sender(Terms terms, const std::string& host, int port);

  // An offer ends once its room has been claimed and served, or has waited too long.
  void offer(const Supplier& supplier, int64_t room, Transfer transfer);
  // Ends its offers, and cuts the connections that serve them. It must precede the supplier's end.
  void withdraw(const Supplier& supplier);
  // With null, those that have been claimed and have had no offer yet.
  int open_rooms(const Supplier* supplier) const;

 private:
  using Clock = std::chrono::steady_clock;

  // It stays for as long as it has visitors.
  struct Stock {
    const Supplier* supplier = nullptr;
    std::vector<Transfer> offers;
    std::map<Wanted, PageId> pages;
    bool is_complete = false;  // no more will be offered
    std::condition_variable offered;
    std::set<Channel*> visitors;
    int served = 0;  // connections
    int expected = 1;
    Clock::time_point touched = Clock::now();
  };

  struct Visit {
    explicit Visit(store::Descriptor accepted) : channel(std::move(accepted)) {}

    Channel channel;
    std::future<void> done;
  };

  void listen(const std::stop_token& stop);
  bool admit(std::list<Visit>& visits);
  bool greet(Channel& channel) const;
  void serve(Channel& channel);
  bool send_pages(const Channel& channel, Stock& room, std::span<const Wanted> pages,
                  Version version);
  bool is_asked_again(const Channel& channel) const;
  std::optional<PageId> await_page(const Channel& channel, Stock& room, const Wanted& wanted);
  void tidy();

  const Terms terms_;
  store::Descriptor listener_;
  mutable std::mutex mutex_;
  std::condition_variable left_;
  std::map<int64_t, Stock> rooms_;
  std::jthread thread_;
};

}  // namespace sapwood::peer
