// The kernel of Backend::checksum.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/checksum.h"

namespace sapwood::cuda {

inline constexpr int kMaxChecksumBlocks = 1024;

// Waits for the result. `block_sums` is pinned host memory for so many blocks.
uint64_t checksum(const Queue& queue, Region region, uint64_t* block_sums);

}  // namespace sapwood::cuda
