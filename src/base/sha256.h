// SHA-256, for names that must mean the same in every process and that no client can forge.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace sapwood {

using Digest = std::array<uint8_t, 32>;

// Of the parts, one after the other.
Digest sha256(std::initializer_list<std::span<const std::byte>> parts);

inline Digest sha256(std::string_view text) {
  return sha256({std::as_bytes(std::span(text))});
}

}  // namespace sapwood
