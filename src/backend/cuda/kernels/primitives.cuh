// Small device functions that kernels share: bfloat16 pairs, reductions, copies and the warp-wide
// matrix instruction.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "base/arithmetic.h"
#include "format/tensor.h"

namespace sapwood::cuda {

using Bf16 = __nv_bfloat16;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2E = 1.4426950408889634F;

__device__ inline int lane_index() {
  return threadIdx.x % kWarpSize;
}

__device__ inline int warp_index() {
  return threadIdx.x / kWarpSize;
}

// Exact for a numerator below 2^20, and far cheaper than a division of integers.
__device__ inline int divide_small(int numerator, int denominator) {
  return static_cast<int>(__fdividef(numerator + 0.5F, denominator));
}

__device__ inline uint32_t pack_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ inline float2 unpack_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

__device__ inline uint2 pack_four(float4 values) {
  return {pack_pair(values.x, values.y), pack_pair(values.z, values.w)};
}

__device__ inline float4 unpack_four(uint2 packed) {
  const float2 low = unpack_pair(packed.x);
  const float2 high = unpack_pair(packed.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 operator*(float4 left, float4 right) {
  return {left.x * right.x, left.y * right.y, left.z * right.z, left.w * right.w};
}

__device__ inline float4 operator*(float4 values, float factor) {
  return values * float4{factor, factor, factor, factor};
}

__device__ inline float4 operator+(float4 left, float4 right) {
  return {left.x + right.x, left.y + right.y, left.z + right.z, left.w + right.w};
}

__device__ inline float sum_of_squares(float4 values) {
  return values.x * values.x + values.y * values.y + values.z * values.z + values.w * values.w;
}

template <class T>
__device__ inline T* row_of(const Tensor& tensor, int64_t row) {
  return static_cast<T*>(tensor.data) + row * tensor.stride;
}

// The vector that starts at `address`, which must be aligned for it.
template <class Vector>
__device__ inline Vector& vector_at(void* address) {
  return *static_cast<Vector*>(address);
}

template <class Vector>
__device__ inline const Vector& vector_at(const void* address) {
  return *static_cast<const Vector*>(address);
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float fast_tanh(float value) {
  return 1 - __fdividef(2, fast_exp2(2 * kLog2E * value) + 1);
}

struct Sum {
  template <class T>
  __device__ T operator()(T left, T right) const {
    return left + right;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T left, T right) const {
    return max(left, right);
  }
};

// Reduces over the lanes whose indices differ only in the bits from kFirstBit up to kEndBit.
template <int kFirstBit = 1, int kEndBit = kWarpSize, class T, class Operation>
__device__ inline T warp_reduce(T value, Operation operation) {
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value = operation(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// Every thread of the block must call it, and receives the result.
template <class T, class Operation>
__device__ inline T block_reduce(T value, Operation operation, T neutral = T{}) {
  __shared__ T partials[kWarpSize];
  value = warp_reduce(value, operation);
  if (lane_index() == 0) {
    partials[warp_index()] = value;
  }
  __syncthreads();
  value = lane_index() < blockDim.x / kWarpSize ? partials[lane_index()] : neutral;
  __syncthreads();
  return warp_reduce(value, operation);
}

// Lets the last of `blocks` blocks go on to combine what all of them wrote, which it must read
// through L2. `counter` is zero before and after.
__device__ inline bool is_last_to_arrive(int32_t* counter, int blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(reinterpret_cast<unsigned*>(counter), blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes to shared memory, or zeros if not `present`.
__device__ inline void copy_async(void* target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The cache policy for what is read only once, and so may be the first to leave L2.
__device__ inline uint64_t read_once_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t usual_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// A hint, dropped before Hopper. The address and size are multiples of 16.
__device__ inline void prefetch_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

// sums[16, 8] += a[16, 16] * b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a:    x = (g, 2t..), y = (g + 8, 2t..), z = (g, 2t + 8..), w = (g + 8, 2t + 8..)
//   b:    x = (2t.., g), y = (2t + 8.., g)
//   sums: [0], [1] = (g, 2t..), [2], [3] = (g + 8, 2t..)
// A sum does not care about the order of its terms, so kernels may deal out the inner dimension as
// they like, provided that `a` and `b` agree. That lets a lane use 16 adjacent bytes as they lie.
__device__ inline void multiply_add(float (&sums)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Adds 32 terms to each sum. The operands are 16 bytes, as they lie in memory, of rows g and g + 8
// on the left and of row g on the right.
__device__ inline void multiply_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 right) {
  multiply_add(sums, {upper.x, lower.x, upper.y, lower.y}, {right.x, right.y});
  multiply_add(sums, {upper.z, lower.z, upper.w, lower.w}, {right.z, right.w});
}

}  // namespace sapwood::cuda
