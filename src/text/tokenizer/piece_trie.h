// Finds all the tokens that a text starts with, in one walk over its bytes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace sapwood::tokenization {

// The edges lie in one hash table, and a node is the place of the edge that leads to it.
class PieceTrie {
 public:
  // Holds the spellings that begin with `prefix`, less that prefix.
  PieceTrie(const Vocabulary& vocabulary, std::string_view prefix);

  // Calls `visit(token, bytes)` for each, the shortest first.
  void for_each_prefix(std::string_view text, const auto& visit) const {
    uint32_t node = kRoot;
    for (size_t length = 1; length <= text.size(); ++length) {
      node = place_of(node, text[length - 1]);
      if (edges_[node].parent == kFree) {
        return;
      }
      if (edges_[node].token != kNoToken) {
        visit(edges_[node].token, length);
      }
    }
  }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;
  static constexpr uint32_t kRoot = UINT32_MAX - 1;

  struct Edge {
    uint32_t parent = kFree;
    TokenId token = kNoToken;
    char byte = 0;
  };

  // Of the edge, or else the free one where it belongs.
  uint32_t place_of(uint32_t parent, char byte) const {
    const uint64_t key = uint64_t{parent} << 8 | static_cast<uint8_t>(byte);
    auto place = static_cast<uint32_t>((key * 0x9e3779b97f4a7c15ULL >> 32) * edges_.size() >> 32);
    while (edges_[place].parent != kFree &&
           (edges_[place].parent != parent || edges_[place].byte != byte)) {
      place = place + 1 == edges_.size() ? 0 : place + 1;
    }
    return place;
  }

  std::vector<Edge> edges_;
};

}  // namespace sapwood::tokenization
