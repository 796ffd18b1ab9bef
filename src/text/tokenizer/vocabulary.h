// The model's tokens by id and by spelling, in a few flat arrays so that loading allocates little.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "base/id.h"

namespace sapwood::tokenization {

inline constexpr TokenId kNoToken = -1;
inline constexpr TokenId kMaxTokenId = (1 << 24) - 1;  // tables are indexed by id

// How many items ahead of its work a loop over a hash table prefetches.
inline constexpr size_t kLookAhead = 8;

// Made for strings of a few bytes. Every bit of the result is usable.
inline uint64_t hash_bytes(std::string_view bytes) {
  const auto fold = [](uint64_t bits) {
    const auto product = static_cast<__uint128_t>(bits) * 0x9e3779b97f4a7c15ULL;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  const auto load = [&](size_t offset) {
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + offset, sizeof(word));
    return uint64_t{word};
  };
  uint64_t hash = fold(bytes.size() + 1);
  for (; bytes.size() > 8; bytes.remove_prefix(8)) {
    hash = fold(hash ^ load(0) ^ load(4) << 32);
  }
  if (bytes.size() >= 4) {
    hash ^= load(0) ^ load(bytes.size() - 4) << 32;
  } else if (!bytes.empty()) {
    hash ^= uint8_t(bytes.front()) | uint8_t(bytes[bytes.size() / 2]) << 8 |
            uint8_t(bytes.back()) << 16;
  }
  return fold(fold(hash));
}

// Strings laid end to end.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    offsets_.push_back(bytes_.size());
  }

  size_t size() const { return offsets_.size() - 1; }
  std::string_view operator[](size_t index) const { return joined(index, 1); }
  std::string_view joined(size_t first, size_t count) const {
    return {bytes_.data() + offsets_[first], offsets_[first + count] - offsets_[first]};
  }

 private:
  std::string bytes_;
  std::vector<uint32_t> offsets_ = {0};
};

class Vocabulary {
 public:
  // `ids` gives each spelling's id, and may leave gaps. Throws if either repeats.
  Vocabulary(const StringList& spellings, const std::vector<TokenId>& ids);

  TokenId find(std::string_view spelling) const {
    return slots_[slot_of(spelling, hash_bytes(spelling))].token;
  }
  // Announces a `find`, so that the cache misses of several overlap.
  void prefetch(std::string_view spelling) const {
    __builtin_prefetch(&slots_[hash_bytes(spelling) & (slots_.size() - 1)]);
  }
  // Empty for an id that is not in use.
  std::string_view spelling(TokenId token) const {
    return token < id_limit() ? spellings_[token] : std::string_view();
  }

  int count() const { return count_; }
  TokenId id_limit() const { return static_cast<TokenId>(spellings_.size()); }

 private:
  struct Slot {
    uint32_t tag = 0;  // the hash's upper half
    TokenId token = kNoToken;
  };

  // The slot that holds `spelling`, or else the free one where it belongs.
  size_t slot_of(std::string_view spelling, uint64_t hash) const;

  StringList spellings_;  // by id
  std::vector<Slot> slots_;
  int count_;
};

}  // namespace sapwood::tokenization
