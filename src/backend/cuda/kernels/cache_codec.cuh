// How eight adjacent dimensions of a head lie in the cache: as a uint4 of bfloat16, or as a uint2
// of 8-bit codes. Kernels compute in bfloat16 either way.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/heads.cuh"

namespace sapwood::cuda {

// Calls launch(padded head size, a value of the cached type).
template <class Launch>
void with_cache_format(const AttentionProblem& problem, Launch launch) {
  with_padded_head_size(problem.spec.head_size, [&](auto head_size) {
    problem.codec.code != CacheCode::kNone ? launch(head_size, uint2{})
                                           : launch(head_size, uint4{});
  });
}

template <class Cached>
__device__ inline Cached* cached_vectors(const AttentionProblem& problem, void* plane,
                                         int64_t row) {
  return static_cast<Cached*>(plane) + row * (problem.spec.head_size / 8);
}

template <class Cached>
inline constexpr bool kIsCoded = sizeof(Cached) < sizeof(uint4);

template <class Cached>
__device__ inline Cached encode(const CacheCodec& codec, bool is_value, uint4 vector) {
  if constexpr (kIsCoded<Cached>) {
    const auto narrow = [&](uint32_t first, uint32_t second) -> uint32_t {
      const float4 values = unpack_four({first, second}) * codec.factors[is_value];
      return codec.code == CacheCode::kE5M2 ? __nv_fp8x4_e5m2(values).__x
                                            : __nv_fp8x4_e4m3(values).__x;
    };
    return {narrow(vector.x, vector.y), narrow(vector.z, vector.w)};
  } else {
    return vector;
  }
}

__device__ inline uint4 decode(const CacheCodec& /*codec*/, uint4 cached) {
  return cached;
}

// As code_to_float, two at a time. The selectors put a code in the low byte of each half, and its
// sign in all of the high byte.
__device__ inline uint4 decode(const CacheCodec& codec, uint2 cached) {
  const auto widen = [&](uint32_t codes, uint32_t selector) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "r"(selector));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(pair * codec.raise & codec.mask), "r"(codec.rebias), "r"(0));
    return pair;
  };
  return {widen(cached.x, 0x9180), widen(cached.x, 0xb3a2), widen(cached.y, 0x9180),
          widen(cached.y, 0xb3a2)};
}

// Both leave `target` as it is unless `present`, and keep what is read only once out of L1, and
// first in line to leave L2.
__device__ inline void load_once(uint4& target, const uint4* source, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %5, 0;"
      "  @present ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32"
      "  {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(target.x), "+r"(target.y), "+r"(target.z), "+r"(target.w)
      : "l"(source), "r"(static_cast<int>(present)), "l"(read_once_policy()));
}

__device__ inline void load_once(uint2& target, const uint2* source, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %3, 0;"
      "  @present ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v2.u32 {%0, %1}, [%2], %4; }"
      : "+r"(target.x), "+r"(target.y)
      : "l"(source), "r"(static_cast<int>(present)), "l"(read_once_policy()));
}

}  // namespace sapwood::cuda
