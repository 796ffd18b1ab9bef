// Flash attention for a few hundred queries. Arithmetic bounds its speed.
//
// Each run of positions is packed once into panels of keys and of values, and every tile of queries
// then takes two products with them. Queries are ordered by token and then by head, so a tile spans
// few positions and skips the blocks that none of them sees. Runs start at multiples of their
// length, which makes a token's result independent of how its prompt was cut into chunks.
#pragma once

#include <algorithm>
#include <new>

#include "backend/cpu/kernels/cache_token.h"
#include "backend/cpu/kernels/softmax.h"
#include "backend/cpu/kernels/tile.h"

SAPWOOD_BEGIN_KERNELS

template <class Unit>
class Prefill {
 public:
  static void run(const AttentionTask& task, std::byte* scratch) {
    static_assert(sizeof(Prefill) <= AttentionTask::kScratchBytes);
    [[maybe_unused]] const typename Unit::Session session;
    (new (scratch) Prefill(task))->attend();
  }

 private:
  using Stored = typename Unit::Stored;
  using Input = typename Unit::Input;
  static constexpr int kRun = 128;
  static constexpr int kTileRows = Unit::kTileRows;
  static constexpr int kMaxQueries = round_up(AttentionTask::kMaxQueries, kTileRows);
  static constexpr int kMaxHeadSize = AttentionTask::kMaxHeadSize;
  static constexpr int kPanelBlockWords = Stored::kWords * kPanelColumns;
  static constexpr int kTileBlockWords = Input::kWords * kTileRows;
  static_assert(kPanelColumns == kBlock, "a panel of scores is a block of weights");

  explicit Prefill(const AttentionTask& task)
      : task_(task),
        heads_(task.group_size()),
        query_count_(task.queries.rows * heads_),
        blocks_(ceil_div(task.spec.head_size, kBlock)) {}

  void attend() {
    const int size = task_.spec.head_size;
    std::fill_n(zeros_, blocks_ * Stored::kWords, 0);
    for (int query = 0; query < query_count_; ++query) {
      softmaxes_[query].start(task_.sinks ? task_.sinks + query % heads_ : nullptr, sums(query),
                              blocks_ * kBlock);
    }
    for (begin_ = task_.begin; begin_ < task_.end; begin_ = end_) {
      end_ = std::min(task_.end, task_.spec.chunks.span_end(begin_));
      attend_span();
    }
    for (int query = 0; query < query_count_; ++query) {
      softmaxes_[query].finish(head_of(task_.output, query), size, task_.spec.value_scale);
      if (task_.log_totals != nullptr) {
        task_.log_totals[query] = softmaxes_[query].log_total();
      }
    }
  }

  void attend_span() {
    for (int query = 0; query < query_count_; ++query) {
      pack_query<Input>(task_, query / heads_, query % heads_, begin_, packed_query(query),
                        kTileBlockWords);
    }
    for (int start = begin_ / kRun * kRun; start < end_; start += kRun) {
      for (int block = 0; block < kRun / kBlock && start + block * kBlock < end_; ++block) {
        pack_positions(start, block);
      }
      for (int query = 0; query < query_count_; query += kTileRows) {
        attend_tile(start, query, std::min(kTileRows, query_count_ - query));
      }
    }
  }

  // Zeros stand in for positions outside the span, whose pages may be stale.
  void pack_positions(int start, int block) {
    const Word* keys[kBlock];
    const Word* values[kBlock];
    for (int index = 0; index < kBlock; ++index) {
      const int position = start + block * kBlock + index;
      const bool cached = position >= begin_ && position < end_;
      keys[index] = cached ? task_.cache.key(position) : zeros_;
      values[index] = cached ? task_.cache.value(position) : zeros_;
    }
    if (task_.cache.code != CacheCode::kNone) {
      coded_.widen(task_.cache, keys, values, blocks_);
    }
    pack_keys(keys, key_panel(block));
    for (int panel = 0; panel < blocks_; ++panel) {
      pack_values(values, panel, value_panel(panel, block));
    }
  }

  void pack_keys(const Word* const* keys, Word* panel) const {
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      for (int word = 0; word < blocks_ * Stored::kWords; word += kLanes) {
        Floats square[kLanes];
        SAPWOOD_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          square[lane] = load(keys[column + lane] + word);
        }
        transpose(square);
        SAPWOOD_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          store(panel + (word + lane) * kPanelColumns + column, square[lane]);
        }
      }
    }
  }

  // The panel's columns are one block of the head, and its blocks run over positions.
  static void pack_values(const Word* const* values, int head_block, Word* panel) {
    for (int index = 0; index < kHalfBlock; ++index) {
      SAPWOOD_UNROLL
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        const int word = head_block * Stored::kWords + column % kHalfBlock;
        Stored::write(panel + index * kPanelColumns + column,
                      Stored::read(values[index] + word, column / kHalfBlock),
                      Stored::read(values[kHalfBlock + index] + word, column / kHalfBlock),
                      kPanelColumns);
      }
    }
  }

  void attend_tile(int start, int first_query, int rows) {
    const int first_block = std::max(visible_begin(first_query) - start, 0) / kBlock;
    const int seen = std::clamp(visible_end(first_query + rows - 1) - start, 0, kRun);
    const int blocks = ceil_div(seen, kBlock) - first_block;
    if (blocks <= 0) {
      return;
    }
    for (int block = 0; block < blocks; ++block) {
      Unit::multiply({packed_query(first_query), kTileBlockWords, rows,
                      key_panel(first_block + block), blocks_, scores_[0] + block * kBlock, kRun});
    }
    const int origin = start + first_block * kBlock;
    for (int row = 0; row < rows; ++row) {
      const int query = first_query + row;
      softmaxes_[query].weigh(scores_[row], blocks * kBlock, visible_begin(query) - origin,
                              visible_end(query) - origin, task_.spec.soft_cap);
      pack_row<Input>(scores_[row], blocks * kBlock, 1, nullptr, weights_ + row * Input::kWords,
                      kTileBlockWords);
    }
    for (int panel = 0; panel < blocks_; ++panel) {
      Unit::multiply({weights_, kTileBlockWords, rows, value_panel(panel, first_block), blocks,
                      sums(first_query) + panel * kPanelColumns, blocks_ * kBlock, true});
    }
  }

  int own_end(int query) const { return task_.query_position + query / heads_ + 1; }
  int visible_end(int query) const {
    return task_.is_causal ? std::min(own_end(query), end_) : end_;
  }
  int visible_begin(int query) const {
    return task_.spec.window > 0 ? std::max(own_end(query) - task_.spec.window, begin_) : begin_;
  }

  float* head_of(Tensor tensor, int query) const {
    return tensor.row<float>(query / heads_) + query % heads_ * task_.spec.head_size;
  }
  Word* packed_query(int query) {
    return PackedRows{queries_, kTileRows, blocks_, Input::kWords}.row(query);
  }
  float* sums(int query) { return sums_ + query * blocks_ * kBlock; }
  Word* key_panel(int panel) { return keys_ + panel * blocks_ * kPanelBlockWords; }
  Word* value_panel(int panel, int block) {
    return values_ + (panel * (kRun / kBlock) + block) * kPanelBlockWords;
  }

  const AttentionTask& task_;
  int heads_;
  int query_count_;
  int blocks_;     // in a head
  int begin_ = 0;  // of the current span
  int end_ = 0;
  RunningSoftmax softmaxes_[kMaxQueries];
  CodedRows<Stored> coded_;
  alignas(kLineBytes) Word zeros_[kMaxHeadSize];
  alignas(kLineBytes) float scores_[kTileRows][kRun];
  alignas(kLineBytes) Word weights_[kTileRows * kRun];
  alignas(kLineBytes) Word keys_[kRun * kMaxHeadSize];
  alignas(kLineBytes) Word values_[kRun * kMaxHeadSize];
  alignas(kLineBytes) Word queries_[kMaxQueries * kMaxHeadSize];
  alignas(kLineBytes) float sums_[kMaxQueries * kMaxHeadSize];
};

SAPWOOD_END_KERNELS
