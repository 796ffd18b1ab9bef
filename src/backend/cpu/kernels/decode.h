// Attention for one token, straight from the cache. Memory bounds its speed.
//
// Positions are taken in runs. All heads of the group pass over a run's keys and then its values
// while those are in the first-level cache, and the next run is fetched meanwhile.
#pragma once

#include <algorithm>
#include <new>

#include "backend/cpu/kernels/cache_token.h"
#include "backend/cpu/kernels/softmax.h"

SAPWOOD_BEGIN_KERNELS

template <class Unit>
class Decode {
 public:
  static void run(const AttentionTask& task, std::byte* scratch) {
    static_assert(sizeof(Decode) <= AttentionTask::kScratchBytes);
    (new (scratch) Decode(task))->attend();
  }

 private:
  using Stored = typename Unit::Stored;
  using Input = typename Unit::Input;
  static constexpr int kRun = 32;
  static constexpr int kMaxHeads = AttentionTask::kMaxQueries;

  struct Run {
    const Word* keys[kRun];
    const Word* values[kRun];
  };

  explicit Decode(const AttentionTask& task)
      : task_(task), heads_(task.group_size()), blocks_(ceil_div(task.spec.head_size, kBlock)) {}

  void attend() {
    const int size = task_.spec.head_size;
    for (int head = 0; head < heads_; ++head) {
      softmaxes_[head].start(task_.sinks ? task_.sinks + head : nullptr, sums(head),
                             blocks_ * kBlock);
    }
    for (int begin = task_.begin; begin < task_.end; begin = span_end_) {
      span_end_ = std::min(task_.end, task_.spec.chunks.span_end(begin));
      attend_span(begin);
    }
    for (int head = 0; head < heads_; ++head) {
      softmaxes_[head].finish(task_.output.template row<float>(0) + head * size, size,
                              task_.spec.value_scale);
      if (task_.log_totals != nullptr) {
        task_.log_totals[head] = softmaxes_[head].log_total();
      }
    }
  }

  void attend_span(int begin) {
    locate(task_.cache, begin, *next_);
    for (int head = 0; head < heads_; ++head) {
      pack_query<Input>(task_, 0, head, begin, query(head));
    }
    for (int start = begin; start < span_end_; start += kRun) {
      attend_run(start, std::min(kRun, span_end_ - start));
    }
  }

  // The last position fills a short run.
  void locate(const CachedHead& cache, int start, Run& run) const {
    const CachedHead local = cache;
    for (int index = 0; index < kRun; ++index) {
      const int position = std::min(start + index, task_.end - 1);
      run.keys[index] = local.key(position);
      run.values[index] = local.value(position);
    }
  }

  void attend_run(int start, int count) {
    std::swap(current_, next_);
    if (start + kRun < span_end_) {
      locate(task_.cache, start + kRun, *next_);
    } else {  // the next head is most likely this thread's next task
      CachedHead neighbor = task_.cache;
      neighbor.head = std::min(neighbor.head + 1, task_.spec.kv_heads - 1);
      locate(neighbor, task_.begin, *next_);
    }
    if (task_.cache.code != CacheCode::kNone) {
      coded_.widen(task_.cache, current_->keys, current_->values, blocks_);
    }
    const int padded_count = round_up(count, kLanes);
    int fetched = 0;
    for (int head = 0; head < heads_; ++head) {
      for (int index = 0; index < kRun; index += kLanes) {
        for (; fetched * heads_ < head * kRun + index + kLanes; ++fetched) {
          fetch(next_->keys[fetched], blocks_);
        }
        if (index < count) {
          store(weights_[head] + index, scores(query(head), current_->keys + index));
        }
      }
      softmaxes_[head].weigh(weights_[head], padded_count, 0, count, task_.spec.soft_cap);
    }
    add_values<kLanes / 4>(0, count);
  }

  static void fetch(const Word* words, int blocks) {
    for (int word = 0; word < blocks * Stored::kWords; word += kLineBytes / sizeof(Word)) {
      prefetch(words + word);
    }
  }

  // One for each lane.
  Floats scores(const Word* query, const Word* const* keys) const {
    constexpr int kKeys = 8;  // at a time, so that sums and addresses fit in registers
    Floats sums[kLanes] = {};
    SAPWOOD_UNROLL
    for (int first = 0; first < kLanes; first += kKeys) {
      for (int block = 0; block < blocks_; ++block) {
        SAPWOOD_UNROLL
        for (int part = 0; part < Unit::kSteps * kHalfBlock; part += kLanes) {
          const Floats factors = load(query + block * Input::kWords + part);
          const int word = block * Stored::kWords + part % kHalfBlock;
          SAPWOOD_UNROLL
          for (int key = first; key < first + kKeys; ++key) {
            const Floats stored = Unit::operand(keys[key] + word, part / kHalfBlock, 1);
            sums[key] = Unit::multiply_add(factors, stored, sums[key]);
          }
        }
      }
    }
    return sum_of_each<kLanes>(sums);
  }

  // For all heads from `head` on, `kHeads` at a time.
  template <int kHeads>
  void add_values(int head, int count) {
    for (; head + kHeads <= heads_; head += kHeads) {
      for (int block = 0; block < blocks_; ++block) {
        add_block_of_values<kHeads>(head, block, count);
      }
    }
    if constexpr (kHeads > 1) {
      add_values<kHeads - 1>(head, count);
    }
  }

  template <int kHeads>
  void add_block_of_values(int first_head, int block, int count) {
    constexpr int kVectors = kBlock / kLanes;
    Floats added[kHeads * kVectors] = {};
    for (int index = 0; index < kRun; ++index) {
      fetch(next_->values[index] + block * Stored::kWords, 1);
      if (index >= count) {
        continue;
      }
      const Word* words = current_->values[index] + block * Stored::kWords;
      SAPWOOD_UNROLL
      for (int sum = 0; sum < kHeads * kVectors; ++sum) {
        const int offset = sum / kHeads * kLanes;
        const Floats values = Stored::read(words + offset % kHalfBlock, offset / kHalfBlock);
        added[sum] = fma(splat(weights_[first_head + sum % kHeads][index]), values, added[sum]);
      }
    }
    SAPWOOD_UNROLL
    for (int sum = 0; sum < kHeads * kVectors; ++sum) {
      float* target = sums(first_head + sum % kHeads) + block * kBlock + sum / kHeads * kLanes;
      store(target, load(target) + added[sum]);
    }
  }

  Word* query(int head) { return queries_ + head * blocks_ * Input::kWords; }
  float* sums(int head) { return sums_ + head * blocks_ * kBlock; }

  const AttentionTask& task_;
  int heads_;
  int blocks_;  // in a head
  int span_end_ = 0;
  Run runs_[2];
  Run* current_ = &runs_[0];
  Run* next_ = &runs_[1];
  RunningSoftmax softmaxes_[kMaxHeads];
  CodedRows<Stored> coded_;
  alignas(kLineBytes) float weights_[kMaxHeads][kRun];
  alignas(kLineBytes) Word queries_[kMaxHeads * AttentionTask::kMaxHeadSize];
  alignas(kLineBytes) float sums_[kMaxHeads * AttentionTask::kMaxHeadSize];
};

SAPWOOD_END_KERNELS
