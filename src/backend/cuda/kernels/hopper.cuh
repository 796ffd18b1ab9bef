// Hopper's copy engine, barriers and warpgroup-wide matrix instruction. Kernels that use them have
// an empty body on other GPUs.
//
// Operands in shared memory are panels: rows of 64 bfloat16, whose 16-byte vectors are permuted by
// the row's index modulo 8, starting at a multiple of 1,024 bytes.
#pragma once

#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/tensor_map.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define SAPWOOD_HOPPER 1
#endif

namespace sapwood::cuda {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelAlignment = 1024;

template <int kRows>
struct Panel {
  uint4 vectors[kRows][8];

  __device__ uint4& at(int row, int column) { return vectors[row][column / 8 ^ row % 8]; }
};

// Completes a phase once it has had its arrivals and the bytes that they announced.
struct Barrier {
  uint64_t state;

#ifdef SAPWOOD_HOPPER
  __device__ void reset(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at the same barrier in another block of the cluster.
  __device__ void arrive_at(int block) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Phases count from 0, and phase -1 is complete from the start.
  __device__ void await_phase(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
#endif
};

// Buffers that a producer fills and consumers drain in turn. Use n takes buffer n % kStages.
template <class Buffer, int kStages>
struct alignas(kPanelAlignment) Ring {
  Buffer buffers[kStages];
  Barrier filled[kStages];
  Barrier drained[kStages];

#ifdef SAPWOOD_HOPPER
  __device__ void reset(int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].reset(1);
      drained[stage].reset(consumers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ Buffer& await_empty(unsigned use) {
    drained[use % kStages].await_phase(use / kStages - 1);
    return buffers[use % kStages];
  }

  __device__ Buffer& await_full(unsigned use) {
    filled[use % kStages].await_phase(use / kStages);
    return buffers[use % kStages];
  }

  __device__ Barrier& fill_of(unsigned use) { return filled[use % kStages]; }
  __device__ Barrier& drain_of(unsigned use) { return drained[use % kStages]; }
#endif
};

#ifdef SAPWOOD_HOPPER

// The same in every lane, and known to the compiler to be so.
__device__ inline int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A block is one warpgroup that copies and two that multiply, which take the first one's registers.
__device__ inline void become_producer() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
}

__device__ inline void become_consumer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

__device__ inline void copy_box(void* target, const CUtensorMap& map, int row, int column,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

// Both take a multiple of 16 bytes. The second is for those that are read only once.
__device__ inline void copy_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__device__ inline void stream_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(read_once_policy())
      : "memory");
}

// Copies to the same place, and reports to the same barrier, in both blocks of a cluster of two.
__device__ inline void copy_box_to_both(void* target, const CUtensorMap& map, int row, int column,
                                        Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t{0b11})
      : "memory");
}

// An operand that starts at `start`. If it is transposed, it may go on in panels `panel_bytes`
// apart.
__device__ inline uint64_t describe_operand(const void* start, int panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = 1ULL << 62;
  constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowStride | (panel_bytes / 16) << 16 |
         (shared_address(start) & 0x3ffff) / 16;
}

// What to add to a description to move on by 16 along the inner dimension.
inline constexpr int kNextColumns = 16 * sizeof(Bf16) / 16;
inline constexpr int kNextRows = 16 * kPanelColumns * sizeof(Bf16) / 16;

__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across the instructions above.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount][4]) {
#pragma unroll
  for (int index = 0; index < 4 * kCount; ++index) {
    asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
  }
}

// clang-format off
#define SAPWOOD_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SAPWOOD_SUMS_32(i) \
  SAPWOOD_SUMS_4(i), SAPWOOD_SUMS_4(i + 1), SAPWOOD_SUMS_4(i + 2), SAPWOOD_SUMS_4(i + 3), \
  SAPWOOD_SUMS_4(i + 4), SAPWOOD_SUMS_4(i + 5), SAPWOOD_SUMS_4(i + 6), SAPWOOD_SUMS_4(i + 7)
#define SAPWOOD_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SAPWOOD_NAMES_64 SAPWOOD_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SAPWOOD_NAMES_96 SAPWOOD_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SAPWOOD_NAMES_128 SAPWOOD_NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
// clang-format on

// sums[64, 8 * kCount] = a[64, 16] * b[8 * kCount, 16]^T, plus the old sums if `keep`. Each warp
// holds 16 rows, as in `multiply_add`.
template <int kCount>
__device__ inline void multiply_panels(float (&sums)[kCount][4], uint64_t a, uint64_t b,
                                       bool keep) {
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %18, 0;"
        "  wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"
        "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
        "  %16, %17, keep, 1, 1, 0, 0; }"
        : SAPWOOD_SUMS_4(0), SAPWOOD_SUMS_4(1), SAPWOOD_SUMS_4(2), SAPWOOD_SUMS_4(3)
        : "l"(a), "l"(b), "r"(static_cast<int>(keep)));
  } else if constexpr (kCount == 8) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %34, 0;"
        "  wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
        "  {" SAPWOOD_NAMES_32 "}, %32, %33, keep, 1, 1, 0, 0; }"
        : SAPWOOD_SUMS_32(0)
        : "l"(a), "l"(b), "r"(static_cast<int>(keep)));
  } else if constexpr (kCount == 24) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %98, 0;"
        "  wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16"
        "  {" SAPWOOD_NAMES_96 "}, %96, %97, keep, 1, 1, 0, 0; }"
        : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8), SAPWOOD_SUMS_32(16)
        : "l"(a), "l"(b), "r"(static_cast<int>(keep)));
  } else if constexpr (kCount == 16) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %66, 0;"
        "  wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
        "  {" SAPWOOD_NAMES_64 "}, %64, %65, keep, 1, 1, 0, 0; }"
        : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8)
        : "l"(a), "l"(b), "r"(static_cast<int>(keep)));
  } else {
    static_assert(kCount == 32);
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"
        "  wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"
        "  {" SAPWOOD_NAMES_128 "}, %128, %129, keep, 1, 1, 0, 0; }"
        : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8), SAPWOOD_SUMS_32(16), SAPWOOD_SUMS_32(24)
        : "l"(a), "l"(b), "r"(static_cast<int>(keep)));
  }
}

// The same over all columns of two panels, as one committed group.
template <int kCount>
__device__ inline void start_panel_products(float (&sums)[kCount][4], uint64_t a, uint64_t b,
                                            bool keep) {
  begin_products();
#pragma unroll
  for (int part = 0; part < kPanelColumns / 16; ++part) {
    multiply_panels(sums, a + part * kNextColumns, b + part * kNextColumns, keep || part > 0);
  }
  commit_products();
}

// sums[64, 8 * kCount] += a[64, 16] * b[16, 8 * kCount], with `a` in registers.
template <int kCount>
__device__ inline void multiply_registers(float (&sums)[kCount][4], uint4 a, uint64_t b) {
  if constexpr (kCount == 8) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
        " {" SAPWOOD_NAMES_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : SAPWOOD_SUMS_32(0)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  } else {
    static_assert(kCount == 16);
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
        " {" SAPWOOD_NAMES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
        : SAPWOOD_SUMS_32(0), SAPWOOD_SUMS_32(8)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  }
}

#endif

}  // namespace sapwood::cuda
