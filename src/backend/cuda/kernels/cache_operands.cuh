// Cached keys and values as operands of the warp-wide matrix instruction. bfloat16 goes in as it
// lies. Codes become float16, which takes one instruction for two where bfloat16 would take four,
// so the queries and the weights that meet them are float16 too.
#pragma once

#include <cuda_fp16.h>

#include "backend/cuda/kernels/cache_codec.cuh"

namespace sapwood::cuda {

template <class Cached>
struct Operands;

template <>
struct Operands<uint4> {
  // From bfloat16, and back to float32.
  __device__ static uint4 query(uint4 vector) { return vector; }
  __device__ static Octet unpack(uint4 query) { return Octet::unpack(query); }

  __device__ static uint32_t pack(float low, float high) { return pack_pair(low, high); }
  __device__ static void multiply(float (&sums)[4], uint4 a, uint2 b) { multiply_add(sums, a, b); }

  __device__ static uint4 key(uint4 cached) { return cached; }

  // Dimensions 2 * word and the next, each of both positions.
  __device__ static uint2 values(uint4 first, uint4 second, int word) {
    const uint32_t low = (&first.x)[word];
    const uint32_t high = (&second.x)[word];
    return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
  }
};

template <>
struct Operands<uint2> {
  __device__ static uint4 query(uint4 vector) {
    const auto narrow = [](uint32_t pair) {
      return pack(unpack_pair(pair).x, unpack_pair(pair).y);
    };
    return {narrow(vector.x), narrow(vector.y), narrow(vector.z), narrow(vector.w)};
  }

  __device__ static Octet unpack(uint4 query) {
    const auto widen = [](uint32_t first, uint32_t second) {
      const float2 low = __half22float2(vector_at<__half2>(&first));
      const float2 high = __half22float2(vector_at<__half2>(&second));
      return float4{low.x, low.y, high.x, high.y};
    };
    return {widen(query.x, query.y), widen(query.z, query.w)};
  }

  __device__ static uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  __device__ static void multiply(float (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
};

template <CacheCode kCode>
struct CodedOperands : Operands<uint2> {
  // Four codes, in their order.
  __device__ static uint2 widen(uint32_t codes) {
    if constexpr (kCode == CacheCode::kE5M2) {
      return {__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
    }
    uint2 halves;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(halves.x), "=r"(halves.y)
        : "r"(codes));
#else
    // Each code moves down by a bit below its sign, and 2^8 makes up for the other bias.
    const auto rebias = [](uint32_t raised) {
      const uint32_t pair = (raised & 0x80008000) | (raised >> 1 & 0x3f803f80);
      const __half2 scaled = vector_at<__half2>(&pair) * __float2half2_rn(256);
      return vector_at<uint32_t>(&scaled);
    };
    halves = {rebias(__byte_perm(codes, 0, 0x1404)), rebias(__byte_perm(codes, 0, 0x3424))};
#endif
    return halves;
  }

  __device__ static uint4 key(uint2 cached) {
    const uint2 low = widen(cached.x);
    const uint2 high = widen(cached.y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ static uint2 values(uint2 first, uint2 second, int word) {
    return widen(
        __byte_perm((&first.x)[word / 2], (&second.x)[word / 2], word % 2 == 0 ? 0x5140 : 0x7362));
  }
};

// Calls work(the operands of the cache's format).
template <class Cached, class Work>
__device__ void with_operands(const CacheCodec& codec, Work work) {
  if constexpr (!kIsCoded<Cached>) {
    work(Operands<Cached>{});
  } else if (codec.code == CacheCode::kE5M2) {
    work(CodedOperands<CacheCode::kE5M2>{});
  } else {
    work(CodedOperands<CacheCode::kE4M3>{});
  }
}

}  // namespace sapwood::cuda
