// What Hopper's matrix products share: the pipeline from the copy engine to the warps that
// multiply, and the main loop in bfloat16.
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/hopper.cuh"

namespace sapwood::cuda {

// A ring of stages in shared memory, followed by its barriers.
struct PipelineShape {
  static constexpr int kMaxStages = 12;

  int stages = 0;
  int stage_bytes = 0;  // a multiple of kPanelAlignment

  // As deep as `room_bytes` allow.
  static constexpr PipelineShape fit(int room_bytes, int stage_bytes) {
    stage_bytes = round_up(stage_bytes, kPanelAlignment);
    return {std::min((room_bytes - kBarrierBytes) / stage_bytes, int{kMaxStages}), stage_bytes};
  }
  constexpr int bytes() const { return stages * stage_bytes + kBarrierBytes; }

 private:
  static constexpr int kBarrierBytes = round_up(2 * kMaxStages * sizeof(Barrier), 128);
};

// A step of a product in bfloat16.
struct PanelStage {
  Panel<128> input;
  Panel<256> weights;
};

constexpr PipelineShape panel_pipeline() {
  return {4, sizeof(PanelStage)};
}

#ifdef SAPWOOD_HOPPER

// True in one lane of a warp. The compiler knows that, and so keeps a copy's operands uniform.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected != 0;
}

// One thread's place in a ring. Every consuming warp releases every stage, in its own block and, if
// two blocks are `paired` to share copies, in the other as well.
class Pipeline {
 public:
  __device__ Pipeline(void* memory, const PipelineShape& shape, bool paired)
      : shape_(shape),
        // The shuffle keeps the compiler from working the address out anew in every step.
        start_(__shfl_sync(kAllLanes, shared_address(memory), 0)),
        barriers_(start_ + shape.stages * shape.stage_bytes),
        address_(start_),
        paired_(paired) {}

  // By one warp. Others may use the ring once they have met it at a barrier.
  __device__ void reset(int consuming_warps, int producers = 1) const {
    if (lane_index() < shape_.stages) {
      barrier(lane_index(), kFilled).reset(producers);
      barrier(lane_index(), kDrained).reset(paired_ ? 2 * consuming_warps : consuming_warps);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
  }

  // All threads call both. Neither block of a pair may end while the other can still signal it.
  __device__ void open(int consuming_warps, int producers = 1) const {
    if (warp_index() == 0) {
      reset(consuming_warps, producers);
    }
    paired_ ? sync_cluster() : __syncthreads();
  }
  __device__ void close() const {
    __syncwarp();
    if (paired_) {
      sync_cluster();
    }
  }

  __device__ char* stage() const { return static_cast<char*>(__cvta_shared_to_generic(address_)); }
  __device__ Barrier& filled() const { return barrier(stage_, kFilled); }

  // Each producer waits for the stage to be empty, and announces what it will copy.
  __device__ char* await_empty(int bytes) const {
    barrier(stage_, kDrained).await_phase(lap_ - 1);
    filled().arrive_expecting(bytes);
    return stage();
  }
  __device__ const char* await_full() const {
    filled().await_phase(lap_);
    return stage();
  }

  // Returns the stage that it leaves.
  __device__ int advance() {
    const int left = stage_;
    address_ += shape_.stage_bytes;
    if (++stage_ == shape_.stages) {
      address_ = start_;
      stage_ = 0;
      lap_ ^= 1;
    }
    return left;
  }

  __device__ void release(int stage) const {
    __syncwarp();
    if (lane_index() < (paired_ ? 2 : 1)) {
      barrier(stage, kDrained).arrive_at(lane_index());
    }
  }

  // For a warp that has no part in a tile.
  __device__ void sit_out(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_full();
      release(advance());
    }
  }

 private:
  enum Event { kFilled, kDrained };

  __device__ Barrier& barrier(int stage, Event event) const {
    return *static_cast<Barrier*>(
        __cvta_shared_to_generic(barriers_ + sizeof(Barrier) * (2 * stage + event)));
  }

  PipelineShape shape_;
  uint32_t start_;
  uint32_t barriers_;
  uint32_t address_;  // of the stage
  bool paired_;
  int stage_ = 0;
  int lap_ = 0;
};

// A warpgroup multiplies 64 rows of the input, from `first_row` on, by all weights of the next
// `steps` stages, in order.
__device__ inline void sum_panels(Pipeline& pipeline, int steps, int first_row,
                                  float (&sums)[32][4]) {
  int held = 0;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto& stage = *reinterpret_cast<const PanelStage*>(pipeline.await_full());
    const uint64_t input = describe_operand(stage.input.vectors[first_row]);
    const uint64_t weights = describe_operand(&stage.weights);
    start_panel_products(sums, input, weights, step > 0);
    await_products<1>();
    if (step > 0) {
      pipeline.release(held);
    }
    held = pipeline.advance();
  }
  await_products<0>();
  pin(sums);
  pipeline.release(held);
}

// Four lanes each hold a word of four fragments. Returns all words of fragment `lane % 4`.
__device__ inline uint4 transpose_quad(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

#endif

}  // namespace sapwood::cuda
