// The tasks that end a step: they accept a path, and tell the drafter what has been cached.
#pragma once

#include "ops/adjustment.h"
#include "ops/speculation/drafting.h"

namespace sapwood {

// The passes of a round, cut to what each row keeps.
struct KeptRows {
  BatchRow* targets = nullptr;
  BatchRow* drafts = nullptr;
  int32_t* tips = nullptr;  // each path's last token in the target's pass
};

// Advances each slot along its path. Lays out the draft's pass over the path, padded to the longest
// with its last token, whose sources are rows of the target's pass.
struct AcceptPaths : Round {
  SAPWOOD_TASK void operator()(const auto& team, int row) const {
    const int first = row * shape.width;
    team.each(1, [&](int) { advance(row, find_path(row)); });
    team.each(shape.longest_path(), [&](int offset) {
      const int count = kept.targets[row].token_count;
      const int source = first + paths[first + (offset < count ? offset : count - 1)];
      const int token = row * shape.longest_path() + offset;
      pass.tokens[token] = lookahead > 0 ? samples[source] : trees[source].token;
      pass.sources[token] = source;
    });
  }

  // Returns its length.
  SAPWOOD_TASK int find_path(int row) const {
    const int first = row * shape.width;
    const int most =
        snapshot_interval > 0 ? snapshot_interval - starts[row] % snapshot_interval : shape.width;
    int length = 1;
    int tip = 0;
    paths[first] = 0;
    for (int node = 1; node < shape.width; ++node) {
      paths[first + node] = -1;
      const DraftedToken draft = trees[first + node];
      if (length < most && draft.parent == tip && draft.token == samples[first + tip]) {
        paths[first + length++] = tip = node;
      }
    }
    return length;
  }

  SAPWOOD_TASK void advance(int row, int length) const {
    const int first = row * shape.width;
    step.state.lengths[slot(row)] = starts[row] + length;
    kept.tips[row] = first + paths[first + length - 1];
    step.state.last_tokens[slot(row)] = samples[kept.tips[row]];
    for (int index = 0; index < length && sampling(row).penalties.any(); ++index) {
      const TokenId token = trees[first + paths[first + index]].token;
      Tally& tally = tallies[int64_t{slot(row)} * tally_stride + token];
      tally = count_once_more(tally);
    }
    kept.targets[row] = {slot(row), first, length, starts[row]};
    kept.drafts[row] = {slot(row), row * shape.longest_path(), length, starts[row]};
    pass.rows[row] = {slot(row), row * shape.longest_path(), shape.longest_path(), starts[row]};
    pass.lasts[row] = row * shape.longest_path() + length - 1;
  }

  const TokenId* samples = nullptr;  // [rows, width] after each token of the tree
  int32_t* paths = nullptr;          // [rows, width] places in the tree, then -1
  KeptRows kept;
  Tally* tallies = nullptr;  // as in Adjustments
  int tally_stride = 0;
  int snapshot_interval = 0;  // as in format/snapshot_interval.h
};

// One layer's share of a plane whose page starts with [heads, page_tokens] equal rows.
struct RowPlane {
  PlaneView view;
  int32_t group = 0;
  int32_t heads = 0;
  int32_t row_words = 0;
};

// Moves what a path has cached to the positions that it has won. A token only moves backwards, and
// each thread takes its own words through all of them in order.
struct CompactPaths : Round {
  constexpr int blocks() const { return step.shape.rows * plane_count; }

  SAPWOOD_TASK void operator()(const auto& team, int block) const {
    const int row = block / plane_count;
    const RowPlane plane = planes[block % plane_count];
    const int32_t* path = paths + row * shape.width;
    const int32_t* pages = step.state.page_table(plane.group, slot(row));
    const int row_words = plane.row_words;
    team.each(plane.heads * row_words, [&](int index) {
      const auto word_at = [&](int position) -> uint32_t& {
        std::byte* page = plane.view.data + pages[position >> page_shift] * plane.view.page_bytes;
        const int place = (index / row_words << page_shift) + (position & ((1 << page_shift) - 1));
        return reinterpret_cast<uint32_t*>(page)[place * row_words + index % row_words];
      };
      for (int offset = 1; offset < shape.width && path[offset] >= 0; ++offset) {
        if (path[offset] != offset) {
          word_at(starts[row] + offset) = word_at(starts[row] + path[offset]);
        }
      }
    });
  }

  const int32_t* paths = nullptr;
  const RowPlane* planes = nullptr;
  int plane_count = 0;
  int page_shift = 0;
};

// Makes some rows of a pass a batch of their own, for two-batch overlap.
struct DetachRows {
  constexpr int blocks() const { return 1; }

  SAPWOOD_TASK void operator()(const auto& team, int /*block*/) const {
    team.each(count, [&](int index) {
      detached[index] = rows[index];
      detached[index].first_token -= rows[0].first_token;
    });
  }

  const BatchRow* rows = nullptr;
  int count = 0;
  BatchRow* detached = nullptr;
};

// Lays out the draft's pass over a step that drafted nothing, once that has sampled.
struct RepeatStep {
  constexpr int blocks() const { return step.shape.rows; }

  SAPWOOD_TASK void operator()(const auto& team, int index) const {
    const BatchRow row = step.rows[index];
    const int last = row.first_token + row.token_count - 1;
    const TokenId next =
        next_tokens[index] >= 0 ? next_tokens[index] : step.state.last_tokens[row.slot];
    team.each(row.token_count, [&](int offset) {
      const int token = row.first_token + offset;
      pass.tokens[token] = token + lookahead <= last ? step.tokens[token + lookahead] : next;
      if (offset == 0) {
        pass.rows[index] = {row.slot, token, row.token_count, step.positions[token]};
        pass.lasts[index] = last;
      }
    });
  }

  Batch step;
  const TokenId* next_tokens = nullptr;  // [rows] of the prompt; -1: the row has sampled it
  int lookahead = 0;
  Pass pass;
};

// Keeps the draft's state after each row's last token, for the slot's next round to start from.
// `output` has the slots' memory, but as many rows as the pass.
struct KeepStates : ColumnRuns {
  SAPWOOD_TASK void operator()(const auto& team, int block) const {
    const float* source = floats(states, pass.lasts[row_of(block)]);
    float* target = floats(output, pass.rows[row_of(block)].slot);
    each_column(team, block, [&](int column) { target[column] = source[column]; });
  }

  Tensor states;
  Pass pass;
};

// Writes the tokens of a pass to their plane.
struct RecordTokens {
  constexpr int blocks() const { return rows; }

  SAPWOOD_TASK void operator()(const auto& team, int index) const {
    const BatchRow row = pass.rows[index];
    team.each(row.token_count, [&](int offset) {
      plane.at(state, row.slot, row.start + offset) = pass.tokens[row.first_token + offset];
    });
  }

  int rows = 0;
  Pass pass;
  SlotState state;
  TokenPlane plane;
};

}  // namespace sapwood
