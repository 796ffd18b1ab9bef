#include "tiers/peer/receiver.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/log.h"
#include "tiers/peer/messages.h"
#include "tiers/peer/threads.h"

namespace sapwood::peer {
namespace {

// One core moves and checks a few gigabytes a second.
constexpr int64_t kBytesPerConnection = 16 << 20;
constexpr int kMostConnections = 8;
// One read through NIXL takes the pages that have been located, up to about this much.
constexpr int64_t kBytesPerRead = 4 << 20;
constexpr std::chrono::seconds kAvoidanceTime(60);

}  // namespace

void Receiver::Session::cut() {
  for (Channel& channel : channels) {
    channel.cut();
  }
}

Receiver::Receiver(Link link, Terms terms, OnFailure on_failure)
    : link_(std::move(link)), terms_(std::move(terms)), on_failure_(std::move(on_failure)) {
  if (!terms_.nixl_library.empty()) {
    reader_.emplace(terms_.nixl_library, link_.host.memory().bytes);
  }
}

Receiver::~Receiver() {
  for (const Session& session : sessions_) {
    cancel(session.transfer.request);
  }
}

void Receiver::receive(const Room& room, Transfer transfer) {
  sessions_.remove_if([](const Session& session) {
    return session.done.wait_for(Seconds(0)) == std::future_status::ready;
  });
  int64_t bytes = 0;
  for (const TransferPage& page : transfer.pages) {
    bytes += terms_.fingerprint->layout.groups[page.group].page_bytes();
  }
  Session& session = sessions_.emplace_back();
  session.room = room;
  session.transfer = std::move(transfer);
  session.channels.resize(std::clamp<int64_t>(bytes / kBytesPerConnection, 1, kMostConnections));
  ++open_rooms_;
  if (Result<std::future<void>> started = start_thread([this, &session] { run(session); })) {
    session.done = *std::move(started);
  } else {
    end(session, std::vector<uint8_t>(session.transfer.pages.size()), started.error());
    sessions_.pop_back();
  }
}

void Receiver::cancel(RequestId request) {
  for (Session& session : sessions_) {
    if (session.transfer.request == request) {
      session.is_cancelled = true;
      session.cut();
    }
  }
}

void Receiver::run(Session& session) {
  std::vector<uint8_t> arrived(session.transfer.pages.size());
  const std::optional<Digest> fingerprint = terms_.fingerprint->wait();
  std::optional<Error> error;
  std::once_flag failed;
  const auto fail = [&](const Error& first) {
    std::call_once(failed, [&] { error = first; });
    session.cut();
  };
  if (!fingerprint) {
    fail(invalid("this server's checkpoint has changed since it was loaded"));
  }
  const auto take = [&](int share) {
    if (const Status status = receive_share(session, share, *fingerprint, arrived); !status) {
      fail(status.error());
    }
  };
  std::vector<std::future<void>> shares;
  for (int share = 0; fingerprint && share < std::ssize(session.channels); ++share) {
    Result<std::future<void>> started = start_thread([&take, share] { take(share); });
    if (!started) {
      fail(started.error());
      break;
    }
    shares.push_back(*std::move(started));
  }
  shares.clear();  // which waits for them
  session.cut();
  end(session, arrived, error);
}

void Receiver::end(const Session& session, std::span<const uint8_t> arrived,
                   const std::optional<Error>& error) {
  if (error && !session.is_cancelled) {
    const Room& room = session.room;
    const std::string reason = format("the transfer of room {} from {}:{} failed: {}", room.number,
                                      room.host, room.port, error->message);
    log_warning("{}", reason);
    on_failure_(session.transfer.request, reason);
  }
  --open_rooms_;
  link_.on_done({session.transfer.id, std::vector<bool>(arrived.begin(), arrived.end())});
}

Status Receiver::greet(Channel& channel, const Room& room, const Digest& fingerprint) {
  if (Status connected = channel.connect(room.host, room.port); !connected) {
    return connected;
  }
  const Version version = version_for(room);
  if (Status greeted = channel.greet_as_decode(terms_.secret, fingerprint, version); !greeted) {
    return greeted;
  }
  uint8_t has_nixl = 1;
  if (version == Version::kLocations && !channel.receive(bytes_of(has_nixl))) {
    return silence();
  }
  if (has_nixl == 0) {
    return invalid("the prefill server lacks --disaggregation-transfer-backend nixl");
  }
  return Ok{};
}

// Connections take the pages in turn, so that all of them work on each chunk as it is finished.
Status Receiver::receive_share(Session& session, int index, const Digest& fingerprint,
                               std::span<uint8_t> arrived) {
  Share share{.channel = session.channels[index], .arrived = arrived};
  if (Status greeted = greet(share.channel, session.room, fingerprint); !greeted) {
    return greeted;
  }
  const int stride = static_cast<int>(session.channels.size());
  std::vector<Wanted> wanted;
  for (size_t place = index; place < session.transfer.pages.size(); place += stride) {
    const TransferPage& page = session.transfer.pages[place];
    wanted.push_back({page.hash, page.group});
    share.places.push_back(place);
    share.pages.push_back({page.hash, link_.host.ranges(page.group, page.host)});
  }
  Claim claim{session.room.number, stride, static_cast<int32_t>(wanted.size())};
  const std::span<std::byte> order[] = {bytes_of(claim), std::as_writable_bytes(std::span(wanted))};
  if (!share.channel.send(order)) {
    return silence();
  }
  share.channel.set_patience(terms_.patience);
  return share.channel.version() == Version::kLocations ? read_pages(share, session.room)
                                                        : take_pages(share);
}

Status Receiver::take_pages(const Share& share) const {
  for (size_t index = 0; index < share.pages.size(); ++index) {
    const Arrival arrival = receive_page(share.channel, share.pages[index]);
    if (arrival == Arrival::kBroken) {
      return silence();
    }
    share.arrived[share.places[index]] = arrival == Arrival::kSound ? 1 : 0;
  }
  return Ok{};
}

Status Receiver::read_pages(const Share& share, const Room& room) {
  bool has_failed = false;
  std::string metadata;
  PoolReader::Reads reads;
  std::vector<std::pair<size_t, store::Seal>> seals;  // of the pages in `reads`, by index
  for (size_t index = 0; index < share.pages.size(); ++index) {
    Location location;
    const Arrival arrival = receive_location(share.channel, share.pages[index].bytes(), location);
    if (arrival == Arrival::kBroken) {
      return silence();
    }
    if (arrival == Arrival::kSound && !has_failed) {
      metadata = metadata.empty() ? location.metadata : metadata;
      reads.add(share.pages[index].ranges, location.extents);
      seals.emplace_back(index, location.seal);
    }
    const bool gathers_more =
        index + 1 < share.pages.size() && reads.bytes < kBytesPerRead && share.channel.has_input();
    if (seals.empty() || gathers_more) {
      continue;
    }
    if (Status read = reader_->read(metadata, std::exchange(reads, {})); !read) {
      avoid_nixl(room, read.error());
      has_failed = true;
      seals.clear();
    }
    for (const auto& [page, seal] : std::exchange(seals, {})) {
      share.arrived[share.places[page]] = seal == store::seal_of(share.pages[page]) ? 1 : 0;
    }
  }
  return has_failed ? ask_again(share) : Ok{};
}

// For all of the share's pages, through its connection.
Status Receiver::ask_again(const Share& share) const {
  for (const size_t place : share.places) {
    share.arrived[place] = 0;
  }
  uint8_t again = 1;
  return share.channel.send(bytes_of(again)) ? take_pages(share) : silence();
}

Version Receiver::version_for(const Room& room) {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  std::erase_if(avoided_, [&](const auto& entry) { return entry.second < now; });
  return reader_ && !avoided_.contains({room.host, room.port}) ? Version::kLocations
                                                               : Version::kPages;
}

void Receiver::avoid_nixl(const Room& room, const Error& error) {
  const std::scoped_lock lock(mutex_);
  const auto end = std::chrono::steady_clock::now() + kAvoidanceTime;
  if (avoided_.try_emplace({room.host, room.port}, end).second) {
    log_warning("pages from {}:{} come over TCP for the next {} s: {}", room.host, room.port,
                kAvoidanceTime.count(), error.message);
  }
}

Error Receiver::silence() const {
  return invalid("the prefill server hung up, or sent nothing for {} s", terms_.patience.count());
}

}  // namespace sapwood::peer
