#include "tiers/peer/channel.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <utility>

namespace sapwood::peer {
namespace {

// For connecting and greeting, and for noticing that the other machine has vanished.
constexpr int kSilenceSeconds = 10;

struct Hello {
  std::array<char, 8> magic = {'S', 'A', 'P', 'W', 'P', 'E', 'E', 'R'};
  Version version = Version::kPages;
  Digest nonce{};
};

struct Proof {
  Digest of_secret{};
  Digest fingerprint{};
};

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Result<Addresses> resolve(const std::string& host, int port) {
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  const std::string name = has_brackets ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(name.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return invalid("{}", gai_strerror(code));
  }
  return Addresses(found, freeaddrinfo);
}

void set_option(int socket, int level, int name, const auto& value) {
  setsockopt(socket, level, name, &value, sizeof(value));
}

Hello new_hello() {
  Hello hello;
  SAPWOOD_CHECK(getrandom(hello.nonce.data(), hello.nonce.size(), 0) == std::ssize(hello.nonce));
  return hello;
}

bool speaks_our_protocol(const Hello& hello) {
  return hello.magic == Hello().magic &&
         (hello.version == Version::kPages || hello.version == Version::kLocations);
}

Proof prove(const std::string& secret, const Digest& fingerprint, std::string_view role,
            const Hello& prefill, const Hello& decode) {
  const Digest parts[] = {sha256(secret), sha256(role), prefill.nonce, decode.nonce};
  return {sha256({std::as_bytes(std::span(parts))}), fingerprint};
}

Status compare(const Proof& given, const Proof& expected) {
  // Hashed again, so that the time of the comparison says nothing about the proof.
  if (sha256({std::as_bytes(std::span(given.of_secret))}) !=
      sha256({std::as_bytes(std::span(expected.of_secret))})) {
    return invalid("the two servers have different API keys");
  }
  if (given.fingerprint != expected.fingerprint) {
    return invalid("the two servers differ in weights, cache layout or settings");
  }
  return Ok{};
}

Error broken() {
  return invalid("the connection broke, or the other side is not a Sapwood peer of this version");
}

}  // namespace

store::Descriptor listen_on(const std::string& host, int port, std::string_view flag) {
  const Result<Addresses> addresses = resolve(host, port);
  if (!addresses) {
    throw StartupError("cannot resolve the host {}: {}", host, addresses.error().message);
  }
  const addrinfo& address = **addresses;
  store::Descriptor listener(
      socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  set_option(listener.number(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.number(), address.ai_addr, address.ai_addrlen) != 0 ||
      listen(listener.number(), SOMAXCONN) != 0) {
    throw StartupError("cannot listen on {}:{}: {}; choose another {}", host, port,
                       store::last_error(), flag);
  }
  return listener;
}

Channel::Channel(store::Descriptor accepted) : socket_(std::move(accepted)) {
  configure();
}

Status Channel::connect(const std::string& host, int port) {
  const Result<Addresses> addresses = resolve(host, port);
  if (!addresses) {
    return addresses.error();
  }
  for (const addrinfo* address = addresses->get(); address != nullptr; address = address->ai_next) {
    std::unique_lock lock(mutex_);
    if (is_cut_) {
      return broken();
    }
    socket_ = store::Descriptor(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    lock.unlock();
    configure();
    if (::connect(socket_.number(), address->ai_addr, address->ai_addrlen) == 0) {
      const std::scoped_lock again(mutex_);
      return is_cut_ ? Status(broken()) : Ok{};
    }
  }
  return invalid("{}", store::last_error());
}

// The listener speaks first, so a decode server writes nothing to a port that is not a peer's.
Status Channel::greet_as_prefill(const std::string& secret, const Digest& fingerprint) {
  Hello ours = new_hello();
  Hello theirs;
  Proof given;
  if (!send(bytes_of(ours)) || !receive(bytes_of(theirs)) || !speaks_our_protocol(theirs) ||
      !receive(bytes_of(given))) {
    return broken();
  }
  version_ = theirs.version;
  // One who lacks the secret learns nothing.
  const Proof expected = prove(secret, fingerprint, "decode", ours, theirs);
  const bool knows_secret = static_cast<bool>(compare({given.of_secret, fingerprint}, expected));
  Proof answer = knows_secret ? prove(secret, fingerprint, "prefill", ours, theirs) : Proof();
  return send(bytes_of(answer)) ? compare(given, expected) : broken();
}

Status Channel::greet_as_decode(const std::string& secret, const Digest& fingerprint,
                                Version version) {
  Hello ours = new_hello();
  ours.version = version_ = version;
  Hello theirs;
  if (!receive(bytes_of(theirs)) || !speaks_our_protocol(theirs)) {
    return broken();
  }
  Proof proof = prove(secret, fingerprint, "decode", theirs, ours);
  if (!send(bytes_of(ours)) || !send(bytes_of(proof)) || !receive(bytes_of(proof))) {
    return broken();
  }
  return compare(proof, prove(secret, fingerprint, "prefill", theirs, ours));
}

void Channel::set_patience(Seconds patience) const {
  const int64_t microseconds = std::max<int64_t>(static_cast<int64_t>(1e6 * patience.count()), 1);
  const timeval time{microseconds / 1'000'000, microseconds % 1'000'000};
  set_option(socket_.number(), SOL_SOCKET, SO_RCVTIMEO, time);
  set_option(socket_.number(), SOL_SOCKET, SO_SNDTIMEO, time);
}

bool Channel::send(store::Ranges ranges) const {
  return store::send_blocking(socket_.number(), ranges, 0);
}

bool Channel::send_part(store::Ranges ranges) const {
  return store::send_blocking(socket_.number(), ranges, MSG_MORE);
}

bool Channel::receive(store::Ranges ranges) const {
  return store::receive_blocking(socket_.number(), ranges);
}

bool Channel::has_input() const {
  pollfd watched{socket_.number(), POLLIN};
  return poll(&watched, 1, 0) > 0;
}

bool Channel::has_hung_up() const {
  pollfd watched{socket_.number(), POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

std::string Channel::local_host() const {
  sockaddr_storage address{};
  socklen_t bytes = sizeof address;
  std::array<char, NI_MAXHOST> name{};
  getsockname(socket_.number(), reinterpret_cast<sockaddr*>(&address), &bytes);
  getnameinfo(reinterpret_cast<sockaddr*>(&address), bytes, name.data(), name.size(), nullptr, 0,
              NI_NUMERICHOST);
  return name.data();
}

void Channel::cut() {
  const std::scoped_lock lock(mutex_);
  is_cut_ = true;
  shutdown(socket_.number(), SHUT_RDWR);
}

void Channel::configure() const {
  const int number = socket_.number();
  set_option(number, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(number, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(number, IPPROTO_TCP, TCP_KEEPIDLE, 2);
  set_option(number, IPPROTO_TCP, TCP_KEEPINTVL, 2);
  set_option(number, IPPROTO_TCP, TCP_USER_TIMEOUT, 1000 * kSilenceSeconds);
  set_patience(Seconds(kSilenceSeconds));
}

}  // namespace sapwood::peer
