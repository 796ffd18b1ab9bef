// What every attention kernel does with a head: find it in the cache, normalize it, rotate it.
//
// Kernels are compiled for padded head sizes of 64, 128 and 256, and treat the dimensions beyond
// the true size as zeros.
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/rounding.cuh"
#include "backend/cuda/kernels/row_norm.cuh"

namespace sapwood::cuda {

// A running maximum starts here, not at minus infinity, so that differences are never NaN.
inline constexpr float kNoScore = -1e30F;

template <class Launch>
void with_padded_head_size(int head_size, Launch launch) {
  if (head_size <= 64) {
    launch(std::integral_constant<int, 64>{});
  } else if (head_size <= 128) {
    launch(std::integral_constant<int, 128>{});
  } else {
    launch(std::integral_constant<int, kMaxHeadSize>{});
  }
}

// The index of a place's head vector in either plane.
__device__ inline int cache_row(const AttentionProblem& problem, int slot, int kv_head, int place) {
  const int page = problem.batch.state.page_table(problem.group, slot)[place >> problem.page_shift];
  const int offset = place & ((1 << problem.page_shift) - 1);
  return ((page * problem.spec.kv_heads + kv_head) << problem.page_shift) + offset;
}

// Stores eight dimensions. For a rounded output, a half warp must bring 128 adjacent columns.
__device__ inline void store_output(const AttentionProblem& problem, int token, int head,
                                    int dimension, uint4 values) {
  const int column = head * problem.spec.head_size + dimension;
  if (problem.rounded) {
    round_step(problem.rounded, token, column, values);
  } else {
    vector_at<uint4>(row_of<Bf16>(problem.output, token) + column) = values;
  }
}

// The places that a query sees. Of a stripe it may see none, and the last is then before the first.
__device__ inline int first_place(const AttentionProblem& problem, int position) {
  const int window = problem.spec.window;
  return window > 0 ? problem.places.before(max(0, position - window + 1)) : 0;
}

__device__ inline int last_place(const AttentionProblem& problem, int position) {
  return problem.places.through(position) - 1;
}

// Takes the base-2 logarithm of a softmax's total weight, and keeps the natural one if it is
// wanted.
__device__ inline void store_log_total(const Tensor& log_totals, int token, int head,
                                       float log_mass) {
  if (log_totals.data != nullptr) {
    row_of<float>(log_totals, token)[head] = log_mass * (1 / kLog2E);
  }
}

// A query-key product as a base-2 logit.
__device__ inline float to_logit(const AttentionSpec& spec, float product) {
  if (spec.soft_cap > 0) {
    return spec.soft_cap * kLog2E * fast_tanh(product * __fdividef(spec.scale, spec.soft_cap));
  }
  return product * (spec.scale * kLog2E);
}

// Eight adjacent dimensions of a head.
struct Octet {
  float4 low = {};
  float4 high = {};

  __device__ static Octet unpack(uint4 packed) {
    return {unpack_four({packed.x, packed.y}), unpack_four({packed.z, packed.w})};
  }
  __device__ static Octet load(const float* source) {
    return {vector_at<float4>(source), vector_at<float4>(source + 4)};
  }
  __device__ void store(float* target) const {
    vector_at<float4>(target) = low;
    vector_at<float4>(target + 4) = high;
  }
  __device__ uint4 pack() const {
    return {pack_pair(low.x, low.y), pack_pair(low.z, low.w), pack_pair(high.x, high.y),
            pack_pair(high.z, high.w)};
  }
  __device__ float total() const {
    const float4 sum = low + high;
    return sum.x + sum.y + sum.z + sum.w;
  }
  __device__ float squares() const { return add_squares(add_squares(0, low), high); }
  // Rounds in one way in every kernel, as `squares` does.
  __device__ Octet rotated(const Octet& partner, const Octet& cosines, const Octet& sines) const {
    const auto fused = [](float4 left, float4 right, float4 sum) {
      return float4{fmaf(left.x, right.x, sum.x), fmaf(left.y, right.y, sum.y),
                    fmaf(left.z, right.z, sum.z), fmaf(left.w, right.w, sum.w)};
    };
    const Octet turned = partner * sines;
    return {fused(low, cosines.low, turned.low), fused(high, cosines.high, turned.high)};
  }
  __device__ Octet operator+(const Octet& other) const {
    return {low + other.low, high + other.high};
  }
  __device__ Octet operator*(const Octet& other) const {
    return {low * other.low, high * other.high};
  }
  __device__ Octet operator*(float factor) const { return {low * factor, high * factor}; }
};

__device__ inline float inverse_rms(const AttentionSpec& spec, const Norm& norm, float squares) {
  return rsqrtf(fmaf(squares, __fdividef(1, spec.head_size), norm.epsilon));
}

// Dimensions `dimension` to `dimension + 7` of one head in a token's row of `qkv`. Making one only
// starts its loads, so that several can be in flight before the first is finished.
//
// kHeadSize / 8 adjacent lanes share a head, and the whole warp must take part; lanes with a
// negative `head` receive zeros.
template <int kHeadSize>
class RawHead {
 public:
  RawHead() = default;

  __device__ RawHead(const AttentionProblem& problem, int token, int head, int dimension,
                     int rotation = DualChunk::kKeyRotation)
      : head_(head), dimension_(dimension) {
    const AttentionSpec& spec = problem.spec;
    const Bf16* source = static_cast<const Bf16*>(problem.qkv.data) + token * problem.qkv.stride +
                         head * spec.head_size;
    own_ = is_present(spec) ? vector_at<uint4>(source + dimension) : uint4{};
    if (rotates(spec)) {
      const float* angles = static_cast<const float*>(problem.angles.data) +
                            token * problem.angles.stride + rotation * spec.rotary_size +
                            min(dimension, partner_dimension(spec));
      partner_ = vector_at<uint4>(source + partner_dimension(spec));
      cosines_ = Octet::load(angles);
      sines_ = Octet::load(angles + spec.rotary_size / 2);
    }
  }

  // Normalized and rotated, unless it is a value.
  __device__ uint4 finish(const AttentionSpec& spec) const {
    Octet own = Octet::unpack(own_);
    Octet partner = Octet::unpack(partner_) * (dimension_ < spec.rotary_size / 2 ? -1.0F : 1.0F);
    if (spec.query_norm || spec.key_norm) {
      const Norm norm = head_ < spec.query_heads ? spec.query_norm : spec.key_norm;
      const float squares = warp_reduce<1, kHeadSize / 8>(own.squares(), Sum{});
      if (norm && is_present(spec) && !is_value(spec)) {
        const float factor = inverse_rms(spec, norm, squares);
        own = own * factor * Octet::load(norm.scale + dimension_);
        partner = partner * factor *
                  Octet::load(norm.scale + (rotates(spec) ? partner_dimension(spec) : 0));
      }
    }
    return (rotates(spec) ? own.rotated(partner, cosines_, sines_) : own).pack();
  }

 private:
  __device__ bool is_present(const AttentionSpec& spec) const {
    return head_ >= 0 && dimension_ < spec.head_size;
  }
  __device__ bool is_value(const AttentionSpec& spec) const {
    return head_ >= spec.query_heads + spec.kv_heads;
  }
  __device__ bool rotates(const AttentionSpec& spec) const {
    return head_ >= 0 && !is_value(spec) && dimension_ < spec.rotary_size;
  }
  __device__ int partner_dimension(const AttentionSpec& spec) const {
    const int half = spec.rotary_size / 2;
    return dimension_ < half ? dimension_ + half : dimension_ - half;
  }

  int head_;
  int dimension_;
  uint4 own_;
  uint4 partner_ = {};
  Octet cosines_;
  Octet sines_;
};

// As RawHead, in a third of the instructions, for a query of kHeadSize that rotates whole. A lane
// has eight dimensions of the first half, and their partners in the second.
template <int kHeadSize>
class RawQueryHalves {
 public:
  static constexpr int kHalf = kHeadSize / 2;

  RawQueryHalves() = default;

  __device__ RawQueryHalves(const AttentionProblem& problem, int token, int head, int dimension,
                            int rotation) {
    const Bf16* source = row_of<Bf16>(problem.qkv, token) + head * kHeadSize + dimension;
    const float* angles = row_of<float>(problem.angles, token) + rotation * kHeadSize + dimension;
    halves_[0] = vector_at<uint4>(source);
    halves_[1] = vector_at<uint4>(source + kHalf);
    cosines_ = Octet::load(angles);
    sines_ = Octet::load(angles + kHalf);
  }

  __device__ void finish(const AttentionSpec& spec, int dimension, uint4& first_target,
                         uint4& second_target) const {
    Octet first = Octet::unpack(halves_[0]);
    Octet second = Octet::unpack(halves_[1]);
    if (const Norm& norm = spec.query_norm) {
      const float factor = inverse_rms(spec, norm,
                                       warp_reduce<1, kHalf / 8>(first.squares(), Sum{}) +
                                           warp_reduce<1, kHalf / 8>(second.squares(), Sum{}));
      first = first * factor * Octet::load(norm.scale + dimension);
      second = second * factor * Octet::load(norm.scale + kHalf + dimension);
    }
    first_target = first.rotated(second * -1.0F, cosines_, sines_).pack();
    second_target = second.rotated(first, cosines_, sines_).pack();
  }

 private:
  uint4 halves_[2];
  Octet cosines_;
  Octet sines_;
};

// Brings the scales of the head norms to L1, ahead of their use.
__device__ inline void hint_head_norms(const AttentionSpec& spec) {
  const Norm norm = lane_index() < kWarpSize / 2 ? spec.query_norm : spec.key_norm;
  if (const int dimension = lane_index() % 16 * 16; norm && dimension < spec.head_size) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(norm.scale + dimension));
  }
}

}  // namespace sapwood::cuda
