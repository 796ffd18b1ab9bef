// The running softmax of one query, which sees its scores a few at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

class RunningSoftmax {
 public:
  // `sums` gathers the weighted values, in `padded_size` floats. There may be no sink.
  void start(const float* sink, float* sums, int padded_size) {
    totals_ = Floats{sink != nullptr ? 1.0F : 0.0F};
    top_ = sink != nullptr ? *sink : std::numeric_limits<float>::lowest();
    sums_ = sums;
    padded_size_ = padded_size;
    std::fill_n(sums, padded_size, 0.0F);
  }

  // Turns `count` scores, a whole number of vectors, into weights, and rescales the sums to match.
  // Those outside [begin, end) become 0, whatever they were.
  void weigh(float* scores, int count, int begin, int end, float soft_cap) {
    Floats tops = splat(top_);
    for (int index = 0; index < count; index += kLanes) {
      Floats vector = load(scores + index);
      if (soft_cap > 0) {
        vector = capped(vector, soft_cap);
      }
      if (index < begin || index + kLanes > end) {
        vector = kLaneIndex >= begin - index ? vector : splat(-kInfinity);
        vector = kLaneIndex < end - index ? vector : splat(-kInfinity);
      }
      store(scores + index, vector);
      tops = max(tops, vector);
    }
    raise_top(largest_lane(tops));
    const float top = top_;
    Floats totals = totals_;
    for (int index = 0; index < count; index += kLanes) {
      const Floats weights = exp(load(scores + index) - top);
      store(scores + index, weights);
      totals += weights;
    }
    totals_ = totals;
  }

  void finish(float* output, int size, float scale) const {
    const float factor = scale / sum_of_lanes(totals_);
    for (int index = 0; index < size; index += kLanes) {
      store_first(output + index, load(sums_ + index) * factor, size - index);
    }
  }

  float log_total() const { return top_ + std::log(sum_of_lanes(totals_)); }

 private:
  void raise_top(float top) {
    if (top > top_) {
      const Floats factor = exp(splat(top_ - top));
      top_ = top;
      totals_ *= factor;
      for (int index = 0; index < padded_size_; index += kLanes) {
        store(sums_ + index, load(sums_ + index) * factor);
      }
    }
  }

  Floats totals_;  // of the weights, in all lanes together
  float top_;      // weights are exp(score - top)
  float* sums_;
  int padded_size_;
};

SAPWOOD_END_KERNELS
