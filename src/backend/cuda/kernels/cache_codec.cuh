// How eight adjacent dimensions of a head lie in the cache: as a uint4 of bfloat16, or as a uint2
// of E4M3. Kernels compute in bfloat16 either way.
#pragma once

#include "backend/cuda/kernels/heads.cuh"
#include "format/e4m3.h"

namespace sapwood::cuda {

// Calls launch(padded head size, a value of the cached type).
template <class Launch>
void with_cache_format(const AttentionProblem& problem, Launch launch) {
  with_padded_head_size(problem.spec.head_size, [&](auto head_size) {
    problem.fp8_cache ? launch(head_size, uint2{}) : launch(head_size, uint4{});
  });
}

template <class Cached>
__device__ inline Cached* cached_vectors(const AttentionProblem& problem, void* plane,
                                         int64_t row) {
  return static_cast<Cached*>(plane) + row * (problem.spec.head_size / 8);
}

template <class Cached>
__device__ inline Cached encode(uint4 vector) {
  if constexpr (sizeof(Cached) == sizeof(uint4)) {
    return vector;
  } else {
    const auto narrow = [](uint32_t first, uint32_t second) -> uint32_t {
      const float4 values = unpack_four({first, second});
      return float_to_e4m3(values.x) | float_to_e4m3(values.y) << 8 |
             float_to_e4m3(values.z) << 16 | float_to_e4m3(values.w) << 24;
    };
    return {narrow(vector.x, vector.y), narrow(vector.z, vector.w)};
  }
}

__device__ inline uint4 decode(uint4 cached) {
  return cached;
}

// As e4m3_to_float, two at a time. The selectors put a code in the low byte of each half, and its
// sign in all of the high byte.
__device__ inline uint4 decode(uint2 cached) {
  const auto widen = [](uint32_t codes, uint32_t selector) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "r"(selector));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(pair << 4 & 0x87f087f0), "r"(0x7b807b80), "r"(0));
    return pair;
  };
  return {widen(cached.x, 0x9180), widen(cached.x, 0xb3a2), widen(cached.y, 0x9180),
          widen(cached.y, 0xb3a2)};
}

// Both leave `target` as it is unless `present`, and keep what is read only once out of L1.
__device__ inline void load_once(uint4& target, const uint4* source, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %5, 0;"
      "  @present ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(target.x), "+r"(target.y), "+r"(target.z), "+r"(target.w)
      : "l"(source), "r"(static_cast<int>(present)));
}

__device__ inline void load_once(uint2& target, const uint2* source, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %3, 0;"
      "  @present ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2]; }"
      : "+r"(target.x), "+r"(target.y)
      : "l"(source), "r"(static_cast<int>(present)));
}

}  // namespace sapwood::cuda
