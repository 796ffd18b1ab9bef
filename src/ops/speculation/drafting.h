// The tasks that grow a round's trees.
#pragma once

#include <cmath>

#include "format/tensor.h"
#include "ops/attention.h"
#include "ops/sampling_noise.h"
#include "ops/speculation/round.h"

namespace sapwood {

// How many of `count` nodes come before one. No node scores above its parent, which has the lower
// number, so parents come first.
constexpr int rank_among(const DraftNode* nodes, int count, int index) {
  int rank = 0;
  for (int other = 0; other < count; ++other) {
    const bool ties = nodes[other].score == nodes[index].score;
    rank += (ties ? other < index : nodes[other].score > nodes[index].score) ? 1 : 0;
  }
  return rank;
}

// Of the places before a node's own, those that no ancestor has, as TreeMask wants them.
constexpr uint64_t skipped_places(const DraftNode* nodes, int index) {
  const int own = nodes[index].place;
  uint64_t skipped = (uint64_t{1} << own) - 1;
  for (int above = nodes[index].parent; above >= 0; above = nodes[above].parent) {
    skipped &= ~(uint64_t{1} << (own - 1 - nodes[above].place));
  }
  return skipped;
}

// Follows StepOps::begin on the uploaded step. Makes the roots, and lays out a pass over them whose
// sources are the slots.
struct PlantRoots : Round {
  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    team.each(1, [&](int) {
      starts[row] = step.positions[row];
      nodes_of(row)[0] = {.token = step.tokens[row]};
      frontier[row * shape.breadth] = 0;
      pass.rows[row] = {slot(row), row, 1, starts[row]};
      pass.tokens[row] = step.tokens[row];
      pass.sources[row] = slot(row);
      draws.set(row, slot(row), sampling(row), starts[row] + 1);
    });
  }
};

// Gives the frontier its children, and lays out a pass over the best of them.
struct GrowLevel : Round {
  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    DraftNode* all = nodes_of(row);
    const int first = shape.first_node(level);
    const int count = shape.parents(level) * shape.breadth;
    team.each(count, [&](int index) { all[first + index] = child(row, index); });
    if (level == shape.depth) {
      return;
    }
    team.each(count, [&](int index) {
      if (const int rank = rank_among(all + first, count, index); rank < shape.breadth) {
        feed(row, index, rank);
      }
    });
  }

  SAPWOOD_TASK DraftNode child(int row, int index) const {
    const int parent = frontier[row * shape.breadth + index / shape.breadth];
    const int source = row * shape.parents(level) + index / shape.breadth;
    if (!shape.is_tree()) {
      return {drawn[source], parent};
    }
    const Candidate choice = choices[source * (1 + shape.breadth) + 1 + index % shape.breadth];
    const float logprob = choice.logprob <= 0 ? choice.logprob : -INFINITY;  // it may be NaN
    return {choice.token, parent, 0, nodes_of(row)[parent].score + logprob};
  }

  SAPWOOD_TASK void feed(int row, int index, int rank) const {
    DraftNode* all = nodes_of(row);
    const int node = shape.first_node(level) + index;
    const int token = row * shape.breadth + rank;
    const int root = starts[row] - lookahead;
    all[node].place = 1 + (level - 1) * shape.breadth + rank;
    frontier[token] = node;
    if (rank == 0) {
      pass.rows[row] = {slot(row), token, shape.breadth, root + all[node].place};
    }
    pass.tokens[token] = all[node].token;
    pass.skipped[token] = skipped_places(all, node);
    pass.tree_positions[token] = root + level;
    pass.sources[token] = row * shape.parents(level) + index / shape.breadth;
    draws.set(token, slot(row), sampling(row), starts[row] + level + 1);
  }

  int level = 0;
  const TokenId* drawn = nullptr;      // of a chain: from StepOps::sample
  const Candidate* choices = nullptr;  // of a tree: from StepOps::score
};

// Lays out a pass over all that has been fed before a level, for a draft whose recurrent layers
// keep nothing of a tentative pass. Its sources are the rows that the level grows from.
struct ReplayLevels : Round {
  // A tentative row has more than one token, so a lone root is fed twice.
  constexpr int row_tokens() const { return level == 1 ? 2 : 1 + (level - 1) * shape.breadth; }

  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    const DraftNode* all = nodes_of(row);
    const int first = row * row_tokens();
    const auto feed = [&](int node, int place) {
      pass.tokens[first + place] = all[node].token;
      pass.skipped[first + place] = skipped_places(all, node);
      pass.tree_positions[first + place] = starts[row] + ceil_div(place, shape.breadth);
    };
    team.each(shape.first_node(level), [&](int node) {
      if (node == 0 || all[node].place > 0) {
        feed(node, all[node].place);
      }
    });
    team.each(shape.parents(level), [&](int rank) {
      const int parent = frontier[row * shape.breadth + rank];
      pass.sources[row * shape.parents(level) + rank] = first + all[parent].place;
      if (level == 1) {
        feed(0, 1);
      }
      if (rank == 0) {
        pass.rows[row] = {slot(row), first, row_tokens(), starts[row]};
      }
    });
  }

  int level = 0;
};

// Keeps the best nodes as the tree, and lays out the target's pass over it.
struct PruneTrees : Round {
  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    DraftNode* all = nodes_of(row);
    team.each(shape.nodes(),
              [&](int node) { all[node].place = rank_among(all, shape.nodes(), node); });
    team.each(shape.nodes(), [&](int node) {
      if (all[node].place < shape.width) {
        feed(row, node);
      }
    });
  }

  SAPWOOD_TASK void feed(int row, int node) const {
    const DraftNode* all = nodes_of(row);
    const int token = row * shape.width + all[node].place;
    TokenId* lineage = lineages + token * shape.longest_path();
    int length = 0;
    for (int above = node; above >= 0; above = all[above].parent) {
      lineage[length++] = all[above].token;
    }
    for (int rest = length; rest < shape.longest_path(); ++rest) {
      lineage[rest] = -1;
    }
    if (node == 0) {
      pass.rows[row] = {slot(row), token, shape.width, starts[row]};
    }
    trees[token] = {all[node].token, node == 0 ? -1 : all[all[node].parent].place};
    pass.tokens[token] = all[node].token;
    pass.skipped[token] = skipped_places(all, node);
    pass.tree_positions[token] = starts[row] + length - 1;
    draws.set(token, slot(row), sampling(row), starts[row] + length);
  }
};

// A matrix, cut into runs of columns that each make a block.
struct ColumnRuns {
  static constexpr int kColumns = 1024;

  constexpr int blocks() const { return output.rows * ceil_div(output.columns, kColumns); }
  constexpr int row_of(int block) const { return block % output.rows; }
  static constexpr float* floats(const Tensor& tensor, int64_t row) {
    return static_cast<float*>(tensor.data) + row * tensor.stride;
  }
  SAPWOOD_TASK void each_column(const auto& team, int block, const auto& body) const {
    const int first = block / output.rows * kColumns;
    const int rest = output.columns - first;
    team.each(rest < kColumns ? rest : kColumns, [&](int offset) { body(first + offset); });
  }

  Tensor output;  // float32
};

// Turns logits over a draft's own vocabulary into logits over the target's.
struct WidenLogits : ColumnRuns {
  SAPWOOD_TASK void operator()(const auto& team, int block) const {
    const float* source = floats(input, row_of(block));
    float* target = floats(output, row_of(block));
    each_column(team, block, [&](int token) {
      target[token] = columns[token] >= 0 ? source[columns[token]] : -INFINITY;
    });
  }

  Tensor input;
  const int32_t* columns = nullptr;  // [vocabulary] of the input; -1: the draft lacks the token
};

// Adds each draw's noise to its logits, so that the largest are the likeliest results of the draw.
struct AddNoise : ColumnRuns {
  SAPWOOD_TASK void operator()(const auto& team, int block) const {
    const Sampling sampling = draws.sampled[row_of(block)].sampling;
    if (sampling.temperature == 0 || sampling.top_k == 1) {
      return;
    }
    const uint64_t stream = noise_stream(sampling.seed, draws.positions[row_of(block)]);
    float* logits = floats(output, row_of(block));
    each_column(team, block, [&](int token) {
      if (logits[token] > -INFINITY) {
        logits[token] = logits[token] / sampling.temperature + gumbel_noise(stream, token);
      }
    });
  }

  Draws draws;
};

// Every sequence's own tokens. They are a plane of the cache, so a prefix hit brings them along.
struct TokenPlane {
  SAPWOOD_TASK TokenId& at(const SlotState& state, int slot, int position) const {
    const int32_t page = state.page_table(group, slot)[position >> page_shift];
    return reinterpret_cast<TokenId*>(view.data +
                                      page * view.page_bytes)[position & ((1 << page_shift) - 1)];
  }

  PlaneView view;
  int group = 0;
  int page_shift = 0;
  int window = 0;  // of the group; 0: none
};

// Drafts what followed the longest earlier occurrence of a sequence's end; of equals, the latest.
// If that runs into the end, the draft goes on repeating it. Each further branch of a tree is the
// best occurrence that goes on with another token.
struct LookUpNgram : Round {
  struct Match {
    int length = 0;
    int next = 0;  // the position after it
  };

  // A match of n tokens is taken to go on, token by token, with odds of n + 1 to 1, and each token
  // by which it falls short of the best to halve its chance.
  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    DraftNode* all = nodes_of(row);
    team.each(shape.nodes() - 1, [&](int index) { all[1 + index] = {0, 0, 0, -INFINITY}; });
    int longest = 0;
    for (int branch = 0; branch < shape.breadth; ++branch) {
      const Match match = find(team, row, branch);
      const int first = 1 + branch * shape.depth;
      longest = std::max(longest, match.length);
      const float handicap = logf(0.5F) * static_cast<float>(longest - match.length);
      const float step_score = logf(1 - 1 / static_cast<float>(match.length + 2));
      team.each(shape.depth, [&](int index) {
        all[first + index] = {
            .token = token_at(row, match.next + index % (starts[row] + 1 - match.next)),
            .parent = index == 0 ? 0 : first + index - 1,
            .score = handicap + step_score * static_cast<float>(index + 1)};
      });
    }
  }

  SAPWOOD_TASK Match find(const auto& team, int row, int branch) const {
    const int root = starts[row];
    const int first = plane.window > 0 && root >= plane.window ? root - plane.window + 1 : 0;
    const uint64_t best = team.largest(root - first, [&](int offset) -> uint64_t {
      for (int earlier = 0; earlier < branch; ++earlier) {
        if (token_at(row, first + offset + 1) == nodes_of(row)[1 + earlier * shape.depth].token) {
          return 0;
        }
      }
      int matched = 0;
      while (matched <= offset && matched < longest_match &&
             token_at(row, first + offset - matched) == token_at(row, root - matched)) {
        ++matched;
      }
      return static_cast<uint64_t>(matched) << 32 | static_cast<uint32_t>(offset + 1);
    });
    return {static_cast<int>(best >> 32), first + static_cast<int>(static_cast<uint32_t>(best))};
  }

  SAPWOOD_TASK TokenId token_at(int row, int position) const {
    return position == starts[row] ? nodes_of(row)[0].token
                                   : plane.at(step.state, slot(row), position);
  }

  TokenPlane plane;
  int longest_match = 0;
};

}  // namespace sapwood
