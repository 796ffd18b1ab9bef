// What the kernels of latent attention and its indexer share.
#pragma once

#include "backend/cuda/kernels/heads.cuh"
#include "backend/cuda/kernels/latent.h"
#include "backend/cuda/kernels/launch.cuh"

namespace sapwood::cuda {

// Eight scaled codes in bfloat16. A code's bits, moved into place, are 2^-120 times its value.
__device__ inline uint4 widen_scaled(uint2 codes, float scale) {
  const __nv_bfloat162 factor = __float2bfloat162_rn(scale * 0x1p120F);
  const auto pair = [&](uint32_t four, uint32_t with_signs) {
    uint32_t bits;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(four), "r"(with_signs));
    bits = bits << 4 & 0x87f087f0;
    const __nv_bfloat162 scaled = __hmul2(*reinterpret_cast<const __nv_bfloat162*>(&bits), factor);
    return *reinterpret_cast<const uint32_t*>(&scaled);
  };
  return {pair(codes.x, 0x9180), pair(codes.x, 0xb3a2), pair(codes.y, 0x9180),
          pair(codes.y, 0xb3a2)};
}

}  // namespace sapwood::cuda
