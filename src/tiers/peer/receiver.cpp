#include "tiers/peer/receiver.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/log.h"
#include "tiers/peer/messages.h"

namespace sapwood::peer {
namespace {

// One core moves and checks a few gigabytes a second.
constexpr int64_t kBytesPerConnection = 16 << 20;
constexpr int kMostConnections = 8;

}  // namespace

void Receiver::Session::cut() {
  for (Channel& channel : channels) {
    channel.cut();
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
  const std::shared_ptr<const Fingerprint> fingerprint = link_.fingerprint();
  int64_t bytes = 0;
  for (const TransferPage& page : transfer.pages) {
    bytes += fingerprint->layout.groups[page.group].page_bytes();
  }
  Session& session = sessions_.emplace_back();
  session.room = room;
  session.transfer = std::move(transfer);
  session.channels.resize(std::clamp<int64_t>(bytes / kBytesPerConnection, 1, kMostConnections));
  ++open_rooms_;
  session.done = std::async(std::launch::async, [this, &session] { run(session); });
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
  const std::optional<Digest> fingerprint = link_.fingerprint()->wait();
  std::optional<Error> error;
  std::once_flag failed;
  const auto fail = [&](const Error& first) {
    std::call_once(failed, [&] { error = first; });
    session.cut();
  };
  if (!fingerprint) {
    fail(invalid("this server's checkpoint has changed since it was loaded"));
  }
  std::vector<std::future<void>> shares;
  for (int share = 0; fingerprint && share < std::ssize(session.channels); ++share) {
    shares.push_back(std::async(std::launch::async, [&, share] {
      if (const Status status = receive_share(session, share, *fingerprint, arrived); !status) {
        fail(status.error());
      }
    }));
  }
  shares.clear();  // which waits for them
  session.cut();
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

// Connections take the pages in turn, so that all of them work on each chunk as it is finished.
Status Receiver::receive_share(Session& session, int share, const Digest& fingerprint,
                               std::span<uint8_t> arrived) const {
  Channel& channel = session.channels[share];
  if (Status connected = channel.connect(session.room.host, session.room.port); !connected) {
    return connected;
  }
  if (Status greeted = channel.greet_as_decode(link_.secret, fingerprint); !greeted) {
    return greeted;
  }
  const std::vector<TransferPage>& pages = session.transfer.pages;
  const int stride = static_cast<int>(session.channels.size());
  std::vector<Wanted> wanted;
  for (size_t index = share; index < pages.size(); index += stride) {
    wanted.push_back({pages[index].hash, pages[index].group});
  }
  Claim claim{session.room.number, stride, static_cast<int32_t>(wanted.size())};
  bool is_open =
      channel.send(bytes_of(claim)) && channel.send(std::as_writable_bytes(std::span(wanted)));
  channel.set_patience(link_.patience);
  for (size_t index = share; index < pages.size() && is_open; index += stride) {
    const TransferPage& page = pages[index];
    const Arrival arrival =
        receive_page(channel, {page.hash, link_.host.ranges(page.group, page.host)});
    is_open = arrival != Arrival::kBroken;
    arrived[index] = arrival == Arrival::kSound ? 1 : 0;
  }
  if (!is_open) {
    return invalid("the prefill server hung up, or sent nothing for {} s", link_.patience.count());
  }
  return Ok{};
}

}  // namespace sapwood::peer
