// What the recurrent kernels share: where a chunk lies, and the formulas of ops/recurrence.h.
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/columns.cuh"
#include "backend/cuda/kernels/gate.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/recurrence.h"

namespace sapwood::cuda {

// The most that a block may have on every GPU.
inline constexpr int kPortableSharedBytes = 99 * 1024;

template <class T>
__device__ inline T* page_of(const RecurrenceProblem& problem, PlaneView plane, int slot) {
  const int page = problem.batch.state.page_table(problem.group, slot)[0];
  return reinterpret_cast<T*>(plane.data + page * plane.page_bytes);
}

__device__ inline bool is_fresh(const Batch& batch, const BatchRow& row) {
  return batch.positions[row.first_token] == 0;
}

__device__ inline int first_chunk(const Batch& batch, int row) {
  return row + max(batch.rows[row].first_token - batch.shape.single_rows, 0) / kChunkTokens;
}

struct Chunk {
  __device__ int first_token() const { return row.first_token + offset; }
  // Not positive for a number that falls into a gap.
  __device__ int token_count() const { return min(row.token_count - offset, kChunkTokens); }

  BatchRow row;
  int offset = 0;
};

__device__ inline Chunk find_chunk(const Batch& batch, int number) {
  if (number < batch.shape.single_rows) {
    return {batch.rows[number], 0};
  }
  int row = batch.shape.single_rows;
  for (int end = batch.shape.rows; end - row > 1;) {
    const int middle = (row + end) / 2;
    (first_chunk(batch, middle) <= number ? row : end) = middle;
  }
  return {batch.rows[row], (number - first_chunk(batch, row)) * kChunkTokens};
}

__device__ inline float elapsed_time(const RecurrenceSpec& spec, float step) {
  const float softplus = fmaxf(step, 0) + log1pf(__expf(-fabsf(step)));
  return fminf(fmaxf(softplus, spec.least_time), spec.most_time);
}

__device__ inline float log_decay(const RecurrenceSpec& spec, float rate, float step) {
  return spec.decay_floor < 0 ? spec.decay_floor * logistic(rate * step)
                              : -rate * elapsed_time(spec, step);
}

// Of a rule with one step for each head.
__device__ inline float head_step(const RecurrenceProblem& problem, int token, int head) {
  return __bfloat162float(*element_at(problem.steps, token, head)) + problem.spec.step_bias[head];
}

// The factor of a token's update.
__device__ inline float strength(const RecurrenceProblem& problem, int token, int head) {
  return problem.spec.is_delta()
             ? logistic(__bfloat162float(*element_at(problem.strengths, token, head)))
             : elapsed_time(problem.spec, head_step(problem, token, head));
}

__device__ inline float own_overlap(const RecurrenceProblem& problem, int token, int head) {
  const RecurrenceSpec& spec = problem.spec;
  return problem.own_overlaps[token * spec.key_heads + head / (spec.value_heads / spec.key_heads)];
}

// Eight adjacent channels.
struct Channels {
  __device__ static Channels unpack(uint4 packed) {
    const float4 low = unpack_four({packed.x, packed.y});
    const float4 high = unpack_four({packed.z, packed.w});
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  __device__ static Channels load(const float* source) {
    const float4 low = vector_at<float4>(source);
    const float4 high = vector_at<float4>(source + 4);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  __device__ uint4 pack() const {
    return {pack_pair(at[0], at[1]), pack_pair(at[2], at[3]), pack_pair(at[4], at[5]),
            pack_pair(at[6], at[7])};
  }

  float at[8];
};

// Calls `body(key size, whether decays differ by channel)`, both as constants.
template <class Body>
void with_head_shape(const RecurrenceSpec& spec, const Body& body) {
  const auto with_size = [&](auto size) {
    if (spec.key_size == size) {
      spec.is_channelwise() ? body(size, std::true_type()) : body(size, std::false_type());
    }
  };
  with_size(std::integral_constant<int, 32>());
  with_size(std::integral_constant<int, 64>());
  with_size(std::integral_constant<int, 128>());
  with_size(std::integral_constant<int, 256>());
}

}  // namespace sapwood::cuda
