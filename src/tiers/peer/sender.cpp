#include "tiers/peer/sender.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "tiers/peer/messages.h"
#include "tiers/peer/threads.h"

namespace sapwood::peer {
namespace {

constexpr auto kGlance = std::chrono::milliseconds(100);
// Further connections wait in the listener's backlog.
constexpr size_t kMostVisits = 2048;

void end_offer(const Supplier& supplier, const Transfer& offer) {
  supplier.link.on_done({offer.id, std::vector<bool>(offer.pages.size(), true)});
}

}  // namespace

Supplier::Supplier(Link own_link, const Terms& terms) : link(std::move(own_link)) {
  if (!terms.nixl_library.empty()) {
    exposed.emplace(terms.nixl_library, link.host.memory().bytes);
  }
}

Sender::Sender(Terms terms, const std::string& host, int port)
    : terms_(std::move(terms)),
      listener_(listen_on(host, port)),
      thread_([this](const std::stop_token& stop) { listen(stop); }) {}

void Sender::offer(const Supplier& supplier, int64_t room_number, Transfer transfer) {
  const std::scoped_lock lock(mutex_);
  Stock& room = rooms_[room_number];
  if (room.supplier == nullptr) {
    room.supplier = &supplier;              // only once, because visitors read it without the mutex
  } else if (room.supplier != &supplier) {  // two requests name one room
    end_offer(supplier, transfer);
    return;
  }
  for (const TransferPage& page : transfer.pages) {
    room.pages[{page.hash, page.group}] = page.host;
  }
  room.is_complete = transfer.is_last;
  room.touched = Clock::now();
  room.offers.push_back(std::move(transfer));
  room.offered.notify_all();
  tidy();
}

void Sender::withdraw(const Supplier& supplier) {
  std::unique_lock lock(mutex_);
  left_.wait(lock, [&] {
    bool is_visited = false;
    for (auto& [number, room] : rooms_) {
      if (room.supplier == &supplier) {
        room.is_complete = true;
        room.expected = 0;
        std::ranges::for_each(room.visitors, &Channel::cut);
        is_visited |= !room.visitors.empty();
      }
    }
    return !is_visited;
  });
  tidy();
}

int Sender::open_rooms(const Supplier* supplier) const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(std::ranges::count_if(
      rooms_, [&](const auto& entry) { return entry.second.supplier == supplier; }));
}

void Sender::listen(const std::stop_token& stop) {
  std::list<Visit> visits;
  while (!stop.stop_requested()) {
    visits.remove_if([](const Visit& visit) {
      return visit.done.wait_for(Seconds(0)) == std::future_status::ready;
    });
    pollfd watched{visits.size() < kMostVisits ? listener_.number() : -1, POLLIN};
    if (poll(&watched, 1, kGlance.count()) > 0 && !admit(visits)) {
      std::this_thread::sleep_for(kGlance);
    }
    const std::scoped_lock lock(mutex_);
    tidy();
  }
  for (Visit& visit : visits) {
    visit.channel.cut();
  }
}

// Fails for want of a descriptor, which leaves the caller in the backlog, or of a thread, which
// hangs up on it.
bool Sender::admit(std::list<Visit>& visits) {
  store::Descriptor accepted{accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC)};
  if (!accepted) {
    return false;
  }
  Visit& visit = visits.emplace_back(std::move(accepted));
  Result<std::future<void>> started = start_thread([this, &visit] {
    serve(visit.channel);
    visit.channel.cut();
  });
  if (!started) {
    log_warning("refused a decode server: {}", started.error().message);
    visits.pop_back();
    return false;
  }
  visit.done = *std::move(started);
  return true;
}

bool Sender::greet(Channel& channel) const {
  const std::optional<Digest> digest = terms_.fingerprint->wait();
  if (!digest) {
    return false;
  }
  if (const Status greeted = channel.greet_as_prefill(terms_.secret, *digest); !greeted) {
    log_warning("refused a decode server: {}", greeted.error().message);
    return false;
  }
  uint8_t has_nixl = terms_.nixl_library.empty() ? 0 : 1;
  return channel.version() == Version::kPages ||
         (channel.send(bytes_of(has_nixl)) && has_nixl != 0);
}

void Sender::serve(Channel& channel) {
  const std::optional<Order> order = greet(channel) ? receive_order(channel) : std::nullopt;
  if (!order) {
    return;
  }
  std::unique_lock lock(mutex_);
  Stock& room = rooms_[order->claim.room];
  room.visitors.insert(&channel);
  room.expected = order->claim.connections;
  lock.unlock();
  if (send_pages(channel, room, order->wanted, channel.version()) &&
      channel.version() == Version::kLocations && is_asked_again(channel)) {
    send_pages(channel, room, order->wanted, Version::kPages);
  }
  lock.lock();
  room.visitors.erase(&channel);
  ++room.served;
  room.touched = Clock::now();
  tidy();
  left_.notify_all();
}

bool Sender::send_pages(const Channel& channel, Stock& room, std::span<const Wanted> pages,
                        Version version) {
  bool has_sent_location = false;
  for (const Wanted& wanted : pages) {
    const std::optional<PageId> found = await_page(channel, room, wanted);
    if (!found || (!found->valid() && !withhold_page(channel))) {
      return false;
    }
    if (found->valid()) {  // so the room has its supplier, which never changes
      const auto& [link, exposed] = *room.supplier;
      const StorePage page{wanted.hash, link.host.ranges(wanted.group, *found)};
      const bool is_sent =
          version == Version::kPages
              ? send_page(channel, page)
              : send_location(channel, page,
                              std::exchange(has_sent_location, true) ? "" : exposed->metadata());
      if (!is_sent) {
        return false;
      }
    }
  }
  return true;
}

// A decode server hangs up once it has read the pages, and sends a byte if it could not.
bool Sender::is_asked_again(const Channel& channel) const {
  uint8_t again = 0;
  channel.set_patience(terms_.patience);
  return channel.receive(bytes_of(again));
}

// Nothing if the connection ends first. The page is invalid if it will not come.
std::optional<PageId> Sender::await_page(const Channel& channel, Stock& room,
                                         const Wanted& wanted) {
  std::unique_lock lock(mutex_);
  const auto is_settled = [&] { return room.is_complete || room.pages.contains(wanted); };
  while (!room.offered.wait_for(lock, kGlance, is_settled)) {
    if (channel.has_hung_up()) {
      return std::nullopt;
    }
  }
  const auto found = room.pages.find(wanted);
  return found != room.pages.end() ? found->second : PageId();
}

// The mutex must be held.
void Sender::tidy() {
  const Clock::time_point now = Clock::now();
  for (auto entry = rooms_.begin(); entry != rooms_.end();) {
    Stock& room = entry->second;
    const bool has_expired = now - room.touched > terms_.patience;
    if (!room.visitors.empty() || (room.served < room.expected && !has_expired)) {
      ++entry;
      continue;
    }
    room.pages.clear();
    for (const Transfer& offer : std::exchange(room.offers, {})) {
      end_offer(*room.supplier, offer);
    }
    entry = room.is_complete || has_expired ? rooms_.erase(entry) : std::next(entry);
  }
}

}  // namespace sapwood::peer
