// The merge rules of byte-pair encoding.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace sapwood::tokenization {

// In tiktoken, a merge has the id of its result as its rank, so several may tie.
enum class MergeRanking : uint8_t { kAsListed, kByResult };

class Merges {
 public:
  // `parts` holds the left and right part of each merge, best rank first.
  Merges(const StringList& parts, MergeRanking ranking, const Vocabulary& vocabulary);

  // Merges the best-ranked pair, the leftmost of equals, until none has a rule. The result is the
  // start of `symbols`, and its length is returned.
  size_t apply(std::span<TokenId> symbols) const;

  bool takes_part(TokenId token) const { return is_part_[token]; }

 private:
  static constexpr uint32_t kNoRank = std::numeric_limits<uint32_t>::max();

  struct Merge {
    uint32_t rank = kNoRank;
    TokenId result = kNoToken;
  };

  struct Slot {
    uint64_t pair = 0;
    Merge merge;
  };

  // The slot that holds `pair`, or else the free one where it belongs.
  size_t slot_of(uint64_t pair, uint64_t hash) const;
  Merge find(TokenId left, TokenId right) const;
  size_t apply_by_scanning(std::span<TokenId> symbols) const;
  size_t apply_by_heap(std::span<TokenId> symbols) const;

  std::vector<Slot> slots_;  // half are free
  // A Bloom filter that fits the processor's cache, as the slots do not: most pairs have no rule.
  std::vector<uint64_t> filter_;
  std::vector<bool> is_part_;  // by id
};

}  // namespace sapwood::tokenization
