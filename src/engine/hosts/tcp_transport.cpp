// One TCP connection between every two hosts. Each host calls the first, learns from it where the
// others listen, and calls those with lower numbers. docs/scaling.md has the protocol.
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "engine/hosts/transports.h"
#include "tiers/peer/channel.h"

namespace sapwood {
namespace {

using Clock = std::chrono::steady_clock;
using peer::Channel;
using peer::Seconds;

constexpr int kProtocolVersion = 1;
constexpr int kTimeoutsToMeet = 10;  // hosts are often started by hand, one after the other
constexpr Seconds kGreetingTime(2);  // that a caller may keep the next one waiting
constexpr std::chrono::milliseconds kRedialTime(50);

struct Address {
  std::string host;
  int port = 0;
};

Address parse_address(const std::string& text) {
  const size_t colon = text.rfind(':');
  Address address{text.substr(0, colon)};
  const char* end = text.data() + text.size();
  if (colon == std::string::npos || colon == 0 ||
      std::from_chars(text.data() + colon + 1, end, address.port).ptr != end || address.port < 1 ||
      address.port > 65535) {
    throw StartupError("--dist-init-addr must be HOST:PORT, not '{}'", text);
  }
  return address;
}

int port_of(const store::Descriptor& listener) {
  sockaddr_in6 address{};  // both families have the port in one place
  socklen_t bytes = sizeof address;
  getsockname(listener.number(), reinterpret_cast<sockaddr*>(&address), &bytes);
  return ntohs(address.sin6_port);
}

// Tells hosts from the other peers that greet in the same way.
Digest purpose() {
  return sha256("sapwood hosts");
}

bool send_frame(const Channel& channel, std::span<const std::byte> frame) {
  auto bytes = static_cast<uint32_t>(frame.size());
  const std::span<std::byte> parts[] = {peer::bytes_of(bytes),
                                        {const_cast<std::byte*>(frame.data()), frame.size()}};
  return channel.send(parts);
}

std::optional<std::vector<std::byte>> receive_frame(const Channel& channel) {
  uint32_t bytes = 0;
  if (!channel.receive(peer::bytes_of(bytes)) || bytes > Transport::kMaxFrameBytes) {
    return std::nullopt;
  }
  std::vector<std::byte> frame(bytes);
  return channel.receive(std::span(frame)) ? std::optional(std::move(frame)) : std::nullopt;
}

void send_json(const Channel& channel, const Json& value) {
  const std::string text = value.dump();
  send_frame(channel, std::as_bytes(std::span(text)));
}

// Null if there is none.
Json receive_json(const Channel& channel) {
  const auto frame = receive_frame(channel).value_or(std::vector<std::byte>());
  Result<Json> value = Json::parse({reinterpret_cast<const char*>(frame.data()), frame.size()});
  return value ? *std::move(value) : Json();
}

using Channels = std::vector<std::unique_ptr<Channel>>;  // by host; this one's is null

class Meeting {
 public:
  Meeting(const HostOptions& options, std::string secret)
      : options_(options),
        secret_(std::move(secret)),
        patience_(kTimeoutsToMeet * options.timeout_seconds),
        deadline_(Clock::now() + std::chrono::duration_cast<Clock::duration>(patience_)),
        channels_(options.hosts) {}

  Channels hold() && {
    const Address first = parse_address(options_.meeting_address);
    options_.index == 0 ? convene(first) : attend(first);
    return std::move(channels_);
  }

 private:
  void convene(const Address& address) {
    const store::Descriptor listener =
        peer::listen_on(address.host, address.port, "--dist-init-addr");
    log_info("waiting at {} for the other nodes", options_.meeting_address);
    const Json roster = admit_later_hosts(listener);
    for (const std::unique_ptr<Channel>& channel : std::span(channels_).subspan(1)) {
      send_json(*channel, roster);
    }
  }

  // A host listens only at the address from which it reaches the first.
  void attend(const Address& first) {
    log_info("calling node 0 at {}", options_.meeting_address);
    Channel& to_first = call(0, first);
    Address own{to_first.local_host()};
    store::Descriptor listener;
    if (options_.index + 1 < options_.hosts) {
      listener = peer::listen_on(own.host, 0, "route to --dist-init-addr");
      own.port = port_of(listener);
    }
    introduce(0, own);
    const Json roster = receive_json(to_first);
    for (int host = 1; host < options_.index; ++host) {
      const Json& entry = roster[std::to_string(host)];
      if (!entry["host"].is_string() || !entry["port"].is_integer()) {
        break;
      }
      call(host, {entry["host"].as_string(), static_cast<int>(entry["port"].as_integer())});
      introduce(host, own);
    }
    if (!roster.is_object() || !channels_[options_.index - 1]) {
      throw StartupError("node 0 has given up before all nodes had come");
    }
    admit_later_hosts(listener);
  }

  Channel& call(int host, const Address& address) {
    Channel& channel = *(channels_[host] = std::make_unique<Channel>());
    Status reached = channel.connect(address.host, address.port);
    while (!reached && Clock::now() < deadline_) {
      std::this_thread::sleep_for(kRedialTime);
      reached = channel.connect(address.host, address.port);
    }
    if (reached) {
      channel.set_patience(patience_);
      reached = channel.greet_as_decode(secret_, purpose());
    }
    if (!reached) {
      throw StartupError("cannot join node {} at {}:{}: {}", host, address.host, address.port,
                         reached.error().message);
    }
    return channel;
  }

  Json card(const Address& address) const {
    return Json::object({{"protocol", kProtocolVersion},
                         {"Sapwood", version()},
                         {"--nnodes", options_.hosts},
                         {"node", options_.index},
                         {"host", address.host},
                         {"port", address.port}});
  }

  void introduce(int host, const Address& own) const {
    send_json(*channels_[host], card(own));
    const Json verdict = receive_json(*channels_[host]);
    if (verdict != Json(true)) {
      throw StartupError("node {} has refused this one: {}", host,
                         verdict.is_string() ? verdict.as_string() : "it has hung up");
    }
  }

  // Returns their cards, by their numbers.
  Json admit_later_hosts(const store::Descriptor& listener) {
    Json roster = Json::object();
    while (std::ssize(roster.as_object()) < options_.hosts - 1 - options_.index) {
      std::unique_ptr<Channel> channel = accept(listener);
      channel->set_patience(kGreetingTime);
      if (const Status greeted = channel->greet_as_prefill(secret_, purpose()); !greeted) {
        log_warning("a caller is not let in as a node: {}", greeted.error().message);
        continue;
      }
      channel->set_patience(patience_);
      Json theirs = receive_json(*channel);
      const Result<int> host = check(theirs);
      send_json(*channel, host ? Json(true) : Json(host.error().message));
      if (!host) {
        log_warning("a caller is not let in as a node: {}", host.error().message);
        continue;
      }
      channels_[*host] = std::move(channel);
      roster.set(std::to_string(*host), std::move(theirs));
    }
    return roster;
  }

  Result<int> check(const Json& theirs) const {
    const Json ours = card({});
    for (const char* key : {"protocol", "Sapwood", "--nnodes"}) {
      if (theirs[key] != ours[key]) {
        return invalid("it has {} {}, and node {} has {}", key, theirs[key].dump(), options_.index,
                       ours[key].dump());
      }
    }
    const int64_t host = theirs["node"].is_integer() ? theirs["node"].as_integer() : 0;
    if (host <= options_.index || host >= options_.hosts || channels_[host]) {
      return invalid("--node-rank {} is taken", host);
    }
    return static_cast<int>(host);
  }

  std::unique_ptr<Channel> accept(const store::Descriptor& listener) const {
    while (Clock::now() < deadline_) {
      pollfd watched{listener.number(), POLLIN};
      poll(&watched, 1, kRedialTime.count());
      if (store::Descriptor socket(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC));
          socket) {
        return std::make_unique<Channel>(std::move(socket));
      }
    }
    const auto missing =
        std::find(channels_.begin() + options_.index + 1, channels_.end(), nullptr);
    throw StartupError("node {} has not come within {} s, which is {} times --dist-timeout",
                       missing - channels_.begin(), patience_.count(), kTimeoutsToMeet);
  }

  const HostOptions& options_;
  std::string secret_;
  Seconds patience_;
  Clock::time_point deadline_;
  Channels channels_;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(int index, Channels channels)
      : index_(index), channels_(std::move(channels)), sending_(channels_.size()) {}

  ~TcpTransport() override {
    for (const std::unique_ptr<Channel>& channel : channels_) {
      if (channel) {
        channel->cut();
      }
    }
  }

  int hosts() const override { return static_cast<int>(channels_.size()); }
  int index() const override { return index_; }

  void listen(Listener listener) override {
    for (int host = 0; host < hosts(); ++host) {
      if (host != index_) {
        readers_.emplace_back([&channel = *channels_[host], host, listener] {
          pthread_setname_np(pthread_self(), "sapwood-link");
          while (auto frame = receive_frame(channel)) {
            listener.on_frame(host, *std::move(frame));
          }
          listener.on_break(host);
        });
      }
    }
  }

  void send(int host, std::span<const std::byte> frame) override {
    const std::scoped_lock lock(sending_[host]);
    send_frame(*channels_[host], frame);
  }

 private:
  int index_;
  Channels channels_;
  std::vector<std::mutex> sending_;  // by host
  std::vector<std::jthread> readers_;
};

}  // namespace

std::unique_ptr<Transport> meet_by_tcp(const HostOptions& options, const std::string& secret) {
  return std::make_unique<TcpTransport>(options.index, Meeting(options, secret).hold());
}

}  // namespace sapwood
