// Threads stride over the region, 16 bytes at a time, and each block leaves its sum for the host to
// add up. Bound by memory.
#include <algorithm>
#include <numeric>

#include "backend/cuda/kernels/checksum.h"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    checksum_kernel(const std::byte* data, int64_t bytes, uint64_t* block_sums) {
  take_turn();
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  uint64_t sum = 0;
#pragma unroll 4
  for (int64_t pair = first; pair < bytes / 16; pair += gridDim.x * kThreads) {
    const ulonglong2 words = vector_at<ulonglong2>(data + 16 * pair);
    sum += checksum_term(words.x, 2 * pair) + checksum_term(words.y, 2 * pair + 1);
  }
  if (first == 0) {
    if (const int64_t last = bytes / 8 - 1; bytes % 16 >= 8) {
      sum += checksum_term(vector_at<uint64_t>(data + 8 * last), last);
    }
    sum += checksum_tail(data, bytes);
  }
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) {
    block_sums[blockIdx.x] = sum;
  }
}

}  // namespace

uint64_t checksum(const Queue& queue, Region region, uint64_t* block_sums) {
  const int64_t bytes = std::ssize(region);
  const auto blocks = static_cast<int>(std::clamp<int64_t>(
      bytes / (16 * kThreads), 1, std::min(4 * queue.multiprocessors, kMaxChecksumBlocks)));
  const Grid grid{.blocks = dim3(blocks), .threads = kThreads, .shares_multiprocessor = false};
  launch(queue, checksum_kernel, grid, region.data(), bytes, block_sums);
  check(cudaStreamSynchronize(queue.stream), "hashing memory");
  return std::accumulate(block_sums, block_sums + blocks, uint64_t{0});
}

}  // namespace sapwood::cuda
