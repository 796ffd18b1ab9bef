// The data layouts of the CPU back end, and the kernels that each instruction set provides.
//
// Everything that is summed over comes in zero-padded blocks of 32 values. A float32 block is 32
// words. A bfloat16 block is 16 words, word i holding values i and 16 + i: that suits dot-product
// instructions, which take any pairing, and a shift or a mask widens either half in order.
//
//   panel        [block][word][32 columns]   the right operand: weights, or keys and values
//   packed rows  [tile][block][row][word]    the left operand: inputs, queries or probabilities
//   cache page   [head][position][block][word]
//
// Panels of quantized weights are described in code_layout.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/encoder_kernels.h"
#include "backend/cpu/recurrence_kernels.h"
#include "base/arithmetic.h"
#include "format/cache_code.h"
#include "format/scaled_codes.h"
#include "ops/attention.h"
#include "ops/linear.h"

namespace sapwood::cpu {

using Word = uint32_t;

constexpr int kBlock = 32;
constexpr int kHalfBlock = kBlock / 2;
constexpr int kPanelColumns = 32;  // with a gate: 16 of the first part, then 16 of the second
constexpr int kLineBytes = 64;

constexpr int block_words(DType dtype) {
  return dtype == DType::kF32 ? kBlock : kHalfBlock;
}

constexpr int64_t dense_panel_words(int inputs, DType dtype) {
  return int64_t{ceil_div(inputs, kBlock)} * block_words(dtype) * kPanelColumns;
}

// Where a value lies among blocks of bfloat16: in which word, and from which bit of it on.
constexpr size_t pair_word(size_t index) {
  return index / kBlock * kHalfBlock + index % kHalfBlock;
}
constexpr int pair_shift(size_t index) {
  return index % kBlock < kHalfBlock ? 0 : 16;
}

constexpr int panel_outputs(Gate gate) {
  return gate == Gate::kNone ? kPanelColumns : kPanelColumns / 2;
}

struct PackedRows {
  int64_t block_stride() const { return int64_t{tile_rows} * words; }
  Word* row(int index) const {
    return data + index / tile_rows * blocks * block_stride() + index % tile_rows * words;
  }

  Word* data = nullptr;
  int tile_rows = 0;
  int blocks = 0;
  int words = 0;  // in a block
};

// Some rows of a linear op times some of its panels.
struct ProductTask {
  static constexpr int kMaxRows = 256;
  static constexpr int kMaxPanels = 4;
  static constexpr int kCachedRows = 32;  // so few stay in the cache from one task to the next
  static constexpr int64_t kScratchBytes = sizeof(float) * kMaxPanels * kMaxRows * kPanelColumns;

  PackedRows input;
  const Word* panels = nullptr;
  int panel_count = 0;
  Gate gate = Gate::kNone;
  const float* bias = nullptr;
  Tensor output;  // the task's rows and columns
  bool accumulate = false;
};

// One sequence's share of one layer's cache, for one key-value head.
struct CachedHead {
  int64_t offset(PlaneView plane, int position) const {
    return pages[position >> page_shift] * plane.page_bytes +
           ((head << page_shift) + (position & ((1 << page_shift) - 1))) * head_bytes;
  }
  Word* key(int position) const {
    return reinterpret_cast<Word*>(keys.data + offset(keys, position));
  }
  Word* value(int position) const {
    return reinterpret_cast<Word*>(values.data + offset(values, position));
  }

  PlaneView keys;
  PlaneView values;
  const int32_t* pages = nullptr;
  int page_shift = 0;
  int64_t head_bytes = 0;
  int head = 0;
  CacheCode code = CacheCode::kNone;  // if there is one, rows are codes, not blocks of words
  PackedLatentRow packing;            // with a code: if not empty, what each row is
};

// The query heads that share a key-value head, for consecutive tokens, over a span of positions.
struct AttentionTask {
  static constexpr int kMaxQueries = 256;   // tokens times heads
  static constexpr int kMaxHeadSize = 576;  // a row of latent attention
  static constexpr int64_t kScratchBytes = 2 << 20;

  int group_size() const { return spec.query_heads / spec.kv_heads; }

  const AttentionSpec& spec;
  CachedHead cache;
  Tensor queries;          // [tokens, group_size * head_size]
  int query_position = 0;  // of the first token
  int begin = 0;           // every position in [begin, end) is cached
  int end = 0;
  const float* sinks = nullptr;  // [group_size]
  Tensor output;                 // as `queries`
  float* log_totals = nullptr;   // [tokens, group_size] of the softmaxes, if wanted
  bool is_causal = true;         // if not, every query sees the whole span
  Tensor angles;                 // of these tokens, if their queries have yet to rotate
};

// How a product wants its inputs packed.
struct Tiling {
  int input_words;        // in a block
  int tile_rows;          // at most
  int tile_row_multiple;  // a tile computes its rows rounded up to this
};

struct CodeLayout;

// One way to multiply by panels of quantized weights.
struct QuantizedKernels {
  const char* name;
  const char* method;
  Tiling tiling;

  void (*pack_input)(const CodeLayout& layout, const Norm& norm, const float* input,
                     const PackedRows& packed, int row);
  void (*multiply)(const CodeLayout& layout, const ProductTask& task, std::byte* scratch);
};

// One instruction set's kernels for one type of weights and cache. Each runs on one thread, with
// that thread's scratch memory.
struct Kernels {
  const char* name;
  Tiling tiling;

  void (*normalize)(const Norm& norm, const float* input, int count, float* output,
                    bool accumulate);
  void (*pack_input)(const Norm& norm, const float* input, int count, const PackedRows& packed,
                     int row);
  void (*multiply)(const ProductTask& task, std::byte* scratch);
  QuantizedKernels widening;

  // Normalizes and rotates one token's queries and keys in place, and caches all its heads.
  // Dual-chunk queries rotate later, once for each span.
  void (*cache_token)(const AttentionSpec& spec, float* qkv, const float* angles, CachedHead cache,
                      int position);
  void (*decode)(const AttentionTask& task, std::byte* scratch);
  void (*prefill)(const AttentionTask& task, std::byte* scratch);

  void (*soft_cap)(float* values, int count, float cap);
  // Both skip NaN. The mass is the sum of exp((value - top) * scale) over values of at least
  // `floor`.
  float (*largest)(const float* values, int count);
  double (*mass)(const float* values, int count, float floor, float top, float scale);

  EncoderKernels encoder;
  RecurrenceKernels recurrence;
};

extern const Kernels kAvx2Float32;
extern const Kernels kAvx2Bf16;
extern const Kernels kAvx512Float32;
extern const Kernels kAvx512Bf16;
extern const Kernels kAvx512DotBf16;
extern const Kernels kAmxBf16;

extern const QuantizedKernels kAvx2Integers;
extern const QuantizedKernels kAvxVnniIntegers;
extern const QuantizedKernels kAvx512Integers;
extern const QuantizedKernels kAvx512VnniIntegers;

}  // namespace sapwood::cpu
