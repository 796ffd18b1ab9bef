// Where a prefill server and a decode server meet for one request. A router names it to both.
#pragma once

#include <cstdint>
#include <string>

namespace sapwood {

struct Room {
  static constexpr int kUsualPort = 8998;

  std::string host;  // the prefill server's
  int port = kUsualPort;
  int64_t number = 0;
};

// A server's part in a pair, and a request's.
enum class Handoff : uint8_t { kNone, kPrefill, kDecode };

}  // namespace sapwood
