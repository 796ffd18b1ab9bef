// A round of speculation as the device sees it. Each row grows a tree of drafts from its last
// token, the target samples after every token of the tree, and the row keeps the path on which each
// draft is what was sampled before it. A chain is a tree whose breadth is 1.
//
// The host knows none of the tokens or lengths, so tasks lay out the batches in between. A task is
// written once for every back end. It has `blocks()` independent pieces, and a team of threads runs
// each: `team.each(count, body)` shares a loop out and ends with a barrier, and
// `team.largest(count, rank)` gives all threads the largest of those unsigned values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/batch.h"

#ifdef __CUDACC__
#define SAPWOOD_TASK __device__
#else
#define SAPWOOD_TASK
#endif

namespace sapwood {

struct RoundShape {
  int depth = 0;    // levels below the root; 0: a plain step
  int breadth = 1;  // nodes of a level that get children, and how many each gets
  int width = 1;    // tokens verified, the root included

  constexpr bool is_tree() const { return breadth > 1; }
  constexpr int longest_path() const { return std::min(depth + 1, width); }
  constexpr int parents(int level) const { return level == 1 ? 1 : breadth; }
  // Of those drafted, which are numbered level by level from the root's 0.
  constexpr int first_node(int level) const {
    return level == 1 ? 1 : 1 + breadth + (level - 2) * breadth * breadth;
  }
  constexpr int nodes() const { return first_node(depth + 1); }
  // The positions that a round may write, in the target's planes or the draft's.
  constexpr int positions() const { return std::max(width, 1 + (depth - 1) * breadth); }

  auto operator<=>(const RoundShape&) const = default;
};

struct DraftNode {
  TokenId token = 0;
  int32_t parent = -1;
  int32_t place = 0;  // among the tokens that a pass has fed, if it is one
  float score = 0;    // the logarithm of the draft's belief in the whole path
};

// The input of the next pass through a model.
struct Pass {
  BatchRow* rows = nullptr;
  TokenId* tokens = nullptr;
  uint64_t* skipped = nullptr;  // these two as in Batch
  int32_t* tree_positions = nullptr;
  int32_t* sources = nullptr;  // [tokens] the row of hidden states that goes with each
  int32_t* lasts = nullptr;    // [rows] each row's last token that counts
};

// Rows of logits to draw from, each posing as a row of a batch. A draft and its verification draw
// with the same noise, so they differ only as far as their logits do.
struct Draws {
  constexpr void set(int index, int slot, const Sampling& sampling, int position) const {
    rows[index] = {.slot = slot};
    sampled[index] = {index, sampling};
    positions[index] = position;
  }

  BatchRow* rows = nullptr;
  SampledRow* sampled = nullptr;
  int32_t* positions = nullptr;  // that the drawn tokens would take
};

struct Round {
  constexpr int blocks() const { return step.shape.rows; }
  constexpr int slot(int row) const { return step.rows[row].slot; }
  constexpr const Sampling& sampling(int row) const { return step.sampled[row].sampling; }
  constexpr DraftNode* nodes_of(int row) const { return nodes + int64_t{row} * shape.nodes(); }

  RoundShape shape;
  int lookahead = 0;  // as in CacheLayout: the draft caches a token this many positions early
  Batch step;         // as uploaded: rows that continue with one token, and sample
  Pass pass;
  Draws draws;

  int32_t* starts = nullptr;      // [rows] the root's position
  DraftNode* nodes = nullptr;     // [rows, nodes]
  int32_t* frontier = nullptr;    // [rows, breadth] the nodes that get children next
  DraftedToken* trees = nullptr;  // [rows, width] what is verified
  TokenId* lineages = nullptr;    // [rows, width, longest_path] as in Adjustments
};

}  // namespace sapwood
