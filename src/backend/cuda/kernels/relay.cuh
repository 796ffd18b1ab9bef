// Hands a few floats from each lane of a warp to the same lane in the next block of its cluster.
#pragma once

#include "backend/cuda/kernels/hopper.cuh"

namespace sapwood::cuda {

// In shared memory, one for each warp. It holds one message, so the blocks must form a ring around
// which a single message travels.
template <int kCount>
class Relay {
 public:
#ifdef SAPWOOD_HOPPER
  // The whole cluster must meet after this, before any block sends.
  __device__ void open() {
    if (lane_index() == 0) {
      arrived_.reset(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }

  __device__ void send(int block, const float2 (&values)[kCount]) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      asm volatile(
          "{ .reg .b32 target, barrier;"
          "  mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
          "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
          "  [target], {%3, %4}, [barrier]; }" ::"r"(shared_address(&values_[index][lane_index()])),
          "r"(shared_address(&arrived_)), "r"(block), "f"(values[index].x), "f"(values[index].y)
          : "memory");
    }
  }

  // `number` counts the messages that this block has received.
  __device__ void receive(int number, float2 (&values)[kCount]) {
    if (lane_index() == 0) {
      arrived_.arrive_expecting(sizeof(values_));
    }
    arrived_.await_phase(number);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      values[index] = values_[index][lane_index()];
    }
  }
#endif

 private:
  float2 values_[kCount][kWarpSize];
  Barrier arrived_;
};

}  // namespace sapwood::cuda
