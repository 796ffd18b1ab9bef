// A TCP connection between a decode server and a prefill server, and how the two open it.
// docs/disaggregation.md has the protocol.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>

#include "base/error.h"
#include "base/sha256.h"
#include "tiers/store/descriptor.h"

namespace sapwood::peer {

using Seconds = std::chrono::duration<double>;

// The decode server chooses. A prefill server greets as version 1, and takes either.
enum class Version : uint32_t {
  kPages = 1,      // pass through the connection
  kLocations = 2,  // do, and the pages are read through NIXL
};

// What a decode server asks for on one connection. `page_count` Wanted follow it.
struct Claim {
  int64_t room = 0;
  int32_t connections = 0;  // that claim this room, in all
  int32_t page_count = 0;
};

struct Wanted {
  Digest hash{};
  int32_t group = 0;

  auto operator<=>(const Wanted&) const = default;
};

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// Throws a StartupError, which names the flag that chose the address.
store::Descriptor listen_on(const std::string& host, int port,
                            std::string_view flag = "--disaggregation-bootstrap-port");

// Its calls block, and fail once the other side has been silent for too long.
class Channel {
 public:
  Channel() = default;
  explicit Channel(store::Descriptor accepted);

  Status connect(const std::string& host, int port);

  // Each side proves that it knows the secret, and then that it has the same model.
  Status greet_as_prefill(const std::string& secret, const Digest& fingerprint);
  Status greet_as_decode(const std::string& secret, const Digest& fingerprint,
                         Version version = Version::kPages);
  Version version() const { return version_; }

  void set_patience(Seconds patience) const;
  bool send(store::Ranges ranges) const;
  bool send_part(store::Ranges ranges) const;  // which may wait for the next `send`
  bool receive(store::Ranges ranges) const;
  bool has_input() const;
  bool send(std::span<std::byte> bytes) const { return send(store::Ranges(&bytes, 1)); }
  bool receive(std::span<std::byte> bytes) const { return receive(store::Ranges(&bytes, 1)); }
  bool has_hung_up() const;
  std::string local_host() const;  // the numeric address of this end

  // Makes every call fail, now and later. Any thread may call it.
  void cut();

 private:
  void configure() const;

  std::mutex mutex_;  // against a cut while the socket changes
  bool is_cut_ = false;
  store::Descriptor socket_;
  Version version_ = Version::kPages;
};

}  // namespace sapwood::peer
