// A step as kernels see it. Every pointer is to the back end's memory, at an address that depends
// only on the step's shape, so a captured graph serves any step of that shape.
#pragma once

#include <cstdint>

#include "step/plan.h"

namespace sapwood {

// All that a kernel launch may depend on.
struct BatchShape {
  int rows = 0;
  int tokens = 0;
  int single_rows = 0;   // rows [0, single_rows) feed one token each; the others feed several
  int longest_row = 0;   // in tokens fed; with padded prompts, only a bound
  int sampled_rows = 0;  // rows of logits
  // Every row feeds `longest_row` drafts, a few but more than one. They may yet be taken back, so
  // recurrences leave their states as they were.
  bool tentative = false;

  void add_row(int fed_tokens) {
    rows += 1;
    tokens += fed_tokens;
    single_rows += fed_tokens == 1 ? 1 : 0;
    longest_row = fed_tokens > longest_row ? fed_tokens : longest_row;
  }

  auto operator<=>(const BatchShape&) const = default;
};

// A plan row, placed in the batch. A padding row feeds token 0 from position 0 of a spare slot,
// whose page tables name a spare page.
struct BatchRow {
  static constexpr int32_t kContinues = -1;

  int32_t slot = 0;
  int32_t first_token = 0;  // its first row in activations
  int32_t token_count = 0;
  int32_t start = 0;  // position of that token, or kContinues: the slot's length and last token
};

// A row of logits to draw from.
struct SampledRow {
  int32_t row = 0;  // the logits follow this batch row's last token
  Sampling sampling;
};

// How the logits of a sampled row change before the draw; ops/adjustment.h has the arithmetic.
struct AdjustedRow {
  int32_t mask = -1;  // which of the masks, if any
  int32_t first_bias = 0;
  int32_t bias_count = 0;
  int32_t counts_last_token = 0;  // if not 0, the slot's last token is not in its tallies yet
};

// How often a slot's sequence has had one token.
using Tally = uint16_t;

struct Adjustments {
  const AdjustedRow* rows = nullptr;  // [sampled_rows]
  const TokenBias* biases = nullptr;  // a row names no token twice
  const uint32_t* masks = nullptr;    // [masks, mask_words] bit t % 32 of word t / 32 allows t
  Tally* tallies = nullptr;           // [slots, tally_stride]
  int mask_words = 0;
  int tally_stride = 0;
  // The drafts that lead to each row of logits count too, but stay out of the tallies.
  const TokenId* lineages = nullptr;  // [sampled_rows, lineage_tokens] padded with -1
  int lineage_tokens = 0;
};

// What outlives a step. True lengths and last tokens live here, and nowhere on the host.
struct SlotState {
  int32_t* lengths = nullptr;      // [slots] positions cached
  TokenId* last_tokens = nullptr;  // [slots] sampled, and not yet fed
  int32_t* page_tables = nullptr;  // [groups, slots, table_pages]
  int slots = 0;                   // the spare one included
  int table_pages = 0;

  constexpr int32_t* page_table(int group, int slot) const {
    return page_tables + (static_cast<int64_t>(group) * slots + slot) * table_pages;
  }
};

struct Batch {
  BatchShape shape;
  SlotState state;

  // Uploaded by the executor.
  const BatchRow* rows = nullptr;          // [rows]
  const SampledRow* sampled = nullptr;     // [sampled_rows]
  const TokenId* fed_tokens = nullptr;     // [tokens] unused where a row continues
  const int32_t* binding_count = nullptr;  // [1]
  const PageBinding* bindings = nullptr;   // [binding_count] no entry twice

  // Only if the rows are tentative trees; see ops/tree_mask.h. Bit i skips position - 1 - i.
  const uint64_t* skipped = nullptr;        // [tokens]
  const int32_t* tree_positions = nullptr;  // [tokens] without those skipped, for rotation

  // Derived by StepOps::begin.
  TokenId* tokens = nullptr;          // [tokens]
  int32_t* positions = nullptr;       // [tokens]
  int32_t* token_slots = nullptr;     // [tokens]
  int32_t* row_lengths = nullptr;     // [rows] positions cached once this step has run
  int32_t* sampled_tokens = nullptr;  // [sampled_rows] rows of activations that logits come from
};

}  // namespace sapwood
