// The softmax of the flash-attention kernels, which takes in one tile of keys after another.
#pragma once

#include "backend/cuda/kernels/query_tile.cuh"

namespace sapwood::cuda {

// A warp's 16 queries, in the layout of the matrix instructions: lane (g, t) has queries g and g +
// 8, and element [i][2h + e] of a tile is query g + 8h at column 8i + 2t + e.
class OnlineSoftmax {
 public:
  __device__ OnlineSoftmax(const AttentionProblem& problem, const QueryTile& tile, int first_query)
      : problem_(problem),
        spec_(problem.spec),
        queries_{tile.query(first_query + lane_index() / 4),
                 tile.query(first_query + lane_index() / 4 + 8)} {}

  // Keys outside the span get no weight.
  __device__ void enter(const QueryTile& tile, KeySpan span) {
    span_ = span;
    seen_by_all_ = {max(span.first, first_place(problem_, tile.last_position())),
                    min(span.last, last_place(problem_, tile.first_position()))};
  }

  // Turns the products with the keys from `first_key` on into weights.
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount][4], int first_key) {
    const Logits logits = mask(scores, first_key);
    raise_peaks(logits);
    exponentiate(scores, logits);
    add_masses(scores);
  }

  // The steps of `weigh`, for a kernel whose tiles are in different blocks. The second needs the
  // peaks of all earlier tiles, and the last their masses.
  struct Logits {
    float sharpness;  // turns a score into one
    float highest[2];
  };

  template <int kCount>
  __device__ Logits mask(float (&scores)[kCount][4], int first_key) const {
    float sharpness = spec_.scale * kLog2E;
    if (spec_.soft_cap > 0) {
      for_each(scores, [&](float& score, int, int) { score = to_logit(spec_, score); });
      sharpness = 1;
    }
    if (first_key < seen_by_all_.first || first_key + 8 * kCount - 1 > seen_by_all_.last) {
      int last_column[2];
      unsigned reach[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first = max(span_.first, first_place(problem_, queries_[half].position));
        const int last = min(span_.last, last_place(problem_, queries_[half].position));
        last_column[half] = last - first_key - lane_index() % 4 * 2;
        reach[half] = max(last - first + 1, 0);
      }
      for_each(scores, [&](float& score, int half, int column) {
        score = static_cast<unsigned>(last_column[half] - column) < reach[half] ? score : -INFINITY;
      });
    }
    float highest[2] = {-INFINITY, -INFINITY};
    for_each(scores,
             [&](float& score, int half, int) { highest[half] = fmaxf(highest[half], score); });
    return {sharpness,
            {warp_reduce<1, 4>(highest[0], Max{}) * sharpness,
             warp_reduce<1, 4>(highest[1], Max{}) * sharpness}};
  }

  __device__ void raise_peaks(const Logits& logits) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peaks_[half], logits.highest[half]);
      decay_[half] = fast_exp2(peaks_[half] - peak);
      peaks_[half] = peak;
    }
  }

  template <int kCount>
  __device__ void exponentiate(float (&scores)[kCount][4], const Logits& logits) const {
    for_each(scores, [&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, logits.sharpness, -peaks_[half]));
    });
  }

  template <int kCount>
  __device__ void add_masses(float (&weights)[kCount][4]) {
    masses_[0] = __fmul_rn(masses_[0], decay_[0]);
    masses_[1] = __fmul_rn(masses_[1], decay_[1]);
    for_each(weights, [&](float& weight, int half, int) { masses_[half] += weight; });
  }

  // Of the lane's query g.
  __device__ float& upper_peak() { return peaks_[0]; }
  __device__ float& upper_mass() { return masses_[0]; }

  // Brings the outputs so far to the scale of the latest weights.
  template <int kCount>
  __device__ void rescale(float (&outputs)[kCount][4]) const {
    for_each(outputs, [&](float& output, int half, int) { output *= decay_[half]; });
  }

  // The weights of keys 16 * step on, as the left operand of a product with the values.
  template <int kCount>
  __device__ static uint4 operand(const float (&weights)[kCount][4], int step) {
    const float(&left)[4] = weights[2 * step];
    const float(&right)[4] = weights[2 * step + 1];
    return {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]), pack_pair(right[0], right[1]),
            pack_pair(right[2], right[3])};
  }

  // Writes the outputs over the warp's queries, where `place(index, dimension)` says that they are.
  template <int kCount, class Place>
  __device__ void finish(const float (&outputs)[kCount][4], Place place) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryTile::Query query = queries_[half];
      const bool sinks = spec_.sinks != nullptr && query.head >= 0;
      const float sink = sinks ? __fmul_rn(spec_.sinks[query.head], kLog2E) : -INFINITY;
      const float peak = fmaxf(peaks_[half], sink);
      const float decay = fast_exp2(peaks_[half] - peak);
      const float mass =
          fmaf(warp_reduce<1, 4>(masses_[half], Sum{}), decay, fast_exp2(sink - peak));
      if (query.head >= 0 && lane_index() % 4 == 0) {
        store_log_total(problem_.log_totals, query.token, query.head, peak + __log2f(mass));
      }
      const float factor = __fdividef(spec_.value_scale * decay, mass);
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        uint4& vector = place(lane_index() / 4 + 8 * half, 8 * index);
        (&vector.x)[lane_index() % 4] =
            pack_pair(outputs[index][2 * half] * factor, outputs[index][2 * half + 1] * factor);
      }
    }
    __syncwarp();
  }

 private:
  // Calls visit(element, half, column less the lane's 2t).
  template <int kCount, class Visit>
  __device__ static void for_each(float (&tile)[kCount][4], Visit visit) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        visit(tile[index][element], element / 2, 8 * index + element % 2);
      }
    }
  }

  const AttentionProblem& problem_;
  const AttentionSpec& spec_;
  QueryTile::Query queries_[2];
  KeySpan span_;
  KeySpan seen_by_all_;
  float peaks_[2] = {kNoScore, kNoScore};
  float masses_[2] = {};  // of this lane's columns
  float decay_[2];
};

}  // namespace sapwood::cuda
