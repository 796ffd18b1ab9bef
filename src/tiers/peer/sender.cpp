#include "tiers/peer/sender.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include "base/log.h"
#include "tiers/peer/messages.h"
#include "tiers/store/page_format.h"

namespace sapwood::peer {
namespace {

constexpr auto kGlance = std::chrono::milliseconds(100);
// Further connections wait in the listener's backlog.
constexpr size_t kMostVisits = 2048;

}  // namespace

Sender::Sender(Link link, const std::string& host, int port)
    : link_(std::move(link)),
      listener_(listen_on(host, port)),
      thread_([this](const std::stop_token& stop) { listen(stop); }) {}

Sender::~Sender() {
  thread_.request_stop();
  thread_.join();
  withdraw();
}

void Sender::offer(int64_t room_number, Transfer transfer) {
  const std::shared_ptr<const Fingerprint> fingerprint = link_.fingerprint();
  const std::scoped_lock lock(mutex_);
  Stock& room = rooms_[room_number];
  for (const TransferPage& page : transfer.pages) {
    room.pages[{page.hash, page.group}] = {page.host, fingerprint};
  }
  room.is_complete = transfer.is_last;
  room.touched = Clock::now();
  room.offers.push_back(std::move(transfer));
  offered_.notify_all();
  tidy(false);
}

void Sender::withdraw() {
  const std::scoped_lock lock(mutex_);
  tidy(true);
}

int Sender::open_rooms() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(rooms_.size());
}

void Sender::listen(const std::stop_token& stop) {
  std::list<Visit> visits;
  while (!stop.stop_requested()) {
    visits.remove_if([](const Visit& visit) {
      return visit.done.wait_for(Seconds(0)) == std::future_status::ready;
    });
    pollfd watched{visits.size() < kMostVisits ? listener_.number() : -1, POLLIN};
    if (poll(&watched, 1, kGlance.count()) > 0) {
      if (store::Descriptor accepted{accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC)}) {
        Visit& visit = visits.emplace_back(std::move(accepted));
        visit.done = std::async(std::launch::async, [this, &visit] {
          serve(visit.channel);
          visit.channel.cut();
        });
      } else {
        std::this_thread::sleep_for(kGlance);  // out of descriptors
      }
    }
    const std::scoped_lock lock(mutex_);
    tidy(false);
  }
  for (Visit& visit : visits) {
    visit.channel.cut();
  }
}

void Sender::serve(Channel& channel) {
  const std::shared_ptr<const Fingerprint> fingerprint = link_.fingerprint();
  const std::optional<Digest> digest = fingerprint->wait();
  if (!digest) {
    return;
  }
  if (const Status greeted = channel.greet_as_prefill(link_.secret, *digest); !greeted) {
    log_warning("refused a decode server: {}", greeted.error().message);
    return;
  }
  const std::optional<Order> order = receive_order(channel);
  if (!order) {
    return;
  }
  const auto& [claim, wanted] = *order;
  std::unique_lock lock(mutex_);
  Stock& room = rooms_[claim.room];  // it stays while it is being served
  ++room.serving;
  room.expected = claim.connections;
  lock.unlock();
  for (const Wanted& page : wanted) {
    if (!send_page(channel, room, page, *fingerprint)) {
      break;
    }
  }
  lock.lock();
  --room.serving;
  ++room.served;
  room.touched = Clock::now();
  tidy(false);
}

// A byte says whether the page follows, with its seal.
bool Sender::send_page(const Channel& channel, Stock& room, const Wanted& wanted,
                       const Fingerprint& fingerprint) {
  std::unique_lock lock(mutex_);
  const auto is_settled = [&] { return room.is_complete || room.pages.contains(wanted); };
  while (!offered_.wait_for(lock, kGlance, is_settled)) {
    if (channel.has_hung_up()) {
      return false;
    }
  }
  const auto found = room.pages.find(wanted);
  uint8_t follows = found != room.pages.end() && found->second.fingerprint.get() == &fingerprint;
  const PageId host_page = follows != 0 ? found->second.page : PageId();
  lock.unlock();
  if (follows == 0) {
    return channel.send(bytes_of(follows));
  }
  StorePage page{wanted.hash, link_.host.ranges(wanted.group, host_page)};
  store::Seal seal = store::seal_of(page);
  page.ranges.insert(page.ranges.begin(), bytes_of(follows));
  page.ranges.push_back(bytes_of(seal));
  return channel.send(page.ranges);
}

// The mutex must be held.
void Sender::tidy(bool withdraws) {
  const Clock::time_point now = Clock::now();
  for (auto entry = rooms_.begin(); entry != rooms_.end();) {
    Stock& room = entry->second;
    const bool has_expired = withdraws || now - room.touched > link_.patience;
    if (room.serving > 0 || (room.served < room.expected && !has_expired)) {
      ++entry;
      continue;
    }
    room.pages.clear();
    for (const Transfer& offer : std::exchange(room.offers, {})) {
      link_.on_done({offer.id, std::vector<bool>(offer.pages.size(), true)});
    }
    entry = room.is_complete || has_expired ? rooms_.erase(entry) : std::next(entry);
  }
}

}  // namespace sapwood::peer
