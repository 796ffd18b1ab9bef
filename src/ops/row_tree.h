// The order in which a recurrence takes the tokens of a row that may be a tree of drafts.
//
// Each token follows its parent, and sees nothing of other branches. In a batch of trees that is
// not tentative, a row has been settled: it takes in only the path to its entry of
// `sampled_tokens`, and owes no output.
#pragma once

#include <cstdint>

#include "ops/tree_mask.h"

namespace sapwood {

// From a row's first token to one of the others. Tokens are counted from the first.
struct RowPath {
  constexpr bool has(int offset) const {
    return offset < end && (offset >= TreeMask::kReach || (omitted >> offset & 1) == 0);
  }

  int end = 0;
  uint64_t omitted = 0;  // bit i: token i lies on another branch
};

class RowTree {
 public:
  constexpr RowTree(const Batch& batch, int index)
      : skipped_(batch.skipped != nullptr ? batch.skipped + batch.rows[index].first_token
                                          : nullptr),
        is_tentative_(batch.shape.tentative),
        end_(skipped_ != nullptr && !is_tentative_
                 ? batch.sampled_tokens[index] - batch.rows[index].first_token + 1
                 : batch.rows[index].token_count) {}

  // No token from here on counts.
  constexpr int end() const { return end_; }

  // The tokens before the row have negative offsets.
  constexpr int parent(int offset) const {
    int above = offset - 1;
    for (uint64_t gaps = offset > 0 ? skipped(offset) : 0; (gaps & 1) != 0; gaps >>= 1) {
      --above;
    }
    return above;
  }

  constexpr int ancestor(int offset, int generations) const {
    for (; generations > 0; --generations) {
      offset = parent(offset);
    }
    return offset;
  }

  // The paths that cover all tokens that count. Each starts from the row's stored state. A row that
  // is not tentative has one, whose state it keeps.
  template <class Body>
  constexpr void for_each_path(const Body& body) const {
    uint64_t unvisited = ~uint64_t{0};
    int tip = end_ - 1;
    do {
      const RowPath path = path_to(tip);
      body(path);
      unvisited &= is_tentative_ ? path.omitted : 0;
      while (unvisited != 0 && (unvisited >> --tip & 1) == 0) {
      }
    } while (unvisited != 0);
  }

 private:
  constexpr uint64_t skipped(int offset) const {
    return skipped_ != nullptr ? skipped_[offset] : 0;
  }

  constexpr RowPath path_to(int tip) const {
    RowPath path{.end = tip + 1};
    for (uint64_t gaps = skipped(tip); gaps != 0; gaps >>= 1) {
      path.omitted |= (gaps & 1) << --tip;
    }
    return path;
  }

  const uint64_t* skipped_;
  bool is_tentative_;
  int end_;
};

}  // namespace sapwood
