#include "server/random_id.h"

#include <unistd.h>

#include <array>
#include <cstdint>

#include "base/check.h"
#include "base/strings.h"

namespace sapwood {

std::string random_id(std::string_view prefix) {
  std::array<uint64_t, 2> bits{};
  SAPWOOD_CHECK(getentropy(bits.data(), sizeof bits) == 0);
  return sapwood::format("{}{:016x}{:016x}", prefix, bits[0], bits[1]);
}

}  // namespace sapwood
