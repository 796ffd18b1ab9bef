// A piece is one layer of one page. Pieces are cut into chunks, which warps take in turn; a warp
// asks for all of its chunk before it writes any, so that enough reads cross the link at once.
//
// The link bounds the speed, and a few blocks fill it. There are no more than that, since each
// takes a multiprocessor from the step that runs beside it. Page ids travel as parameters.
#include <algorithm>
#include <cstdint>

#include "backend/cuda/kernels/page_copy.h"
#include "backend/cuda/kernels/primitives.cuh"
#include "base/arithmetic.h"

namespace sapwood::cuda {
namespace {

constexpr int kBlocks = 4;
constexpr int kThreads = 1024;
constexpr int kWordsPerLane = 8;
constexpr int kChunkWords = kWarpSize * kWordsPerLane;
constexpr int kLaunchPages = 1024;

struct Job {
  PlaneMemory source;
  PlaneMemory target;
  int first_layer;
  int layers;
  int page_count;
  PagePair pages[kLaunchPages];
};

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_pages_kernel(const __grid_constant__ Job job) {
  const int piece_words = static_cast<int>(job.source.page_bytes / sizeof(Word));
  const int piece_chunks = ceil_div(piece_words, kChunkWords);
  const int chunks = job.page_count * job.layers * piece_chunks;
  for (int chunk = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize; chunk < chunks;
       chunk += kBlocks * kThreads / kWarpSize) {
    const int piece = chunk / piece_chunks;
    const int layer = job.first_layer + piece % job.layers;
    const PagePair pair = job.pages[piece / job.layers];
    const int first = chunk % piece_chunks * kChunkWords + threadIdx.x % kWarpSize;
    const Word* source = reinterpret_cast<const Word*>(job.source.at(layer, pair.source)) + first;
    Word* target = reinterpret_cast<Word*>(job.target.at(layer, pair.target)) + first;
    Word words[kWordsPerLane];
#pragma unroll
    for (int index = 0; index < kWordsPerLane; ++index) {
      if (first + index * kWarpSize < piece_words) {
        words[index] = __ldcs(source + index * kWarpSize);
      }
    }
#pragma unroll
    for (int index = 0; index < kWordsPerLane; ++index) {
      if (first + index * kWarpSize < piece_words) {
        __stcs(target + index * kWarpSize, words[index]);
      }
    }
  }
}

// Every piece starts and ends at a multiple of the lowest bit that is set.
uint64_t address_bits(const PlaneMemory& plane) {
  return reinterpret_cast<uintptr_t>(plane.data) | plane.page_bytes | plane.layer_stride |
         plane.page_stride | plane.slab_stride;
}

}  // namespace

void copy_pages(cudaStream_t stream, const PlaneCopy& copy) {
  const uint64_t bits = address_bits(copy.source) | address_bits(copy.target);
  const auto kernel = bits % sizeof(uint4) == 0      ? copy_pages_kernel<uint4>
                      : bits % sizeof(uint32_t) == 0 ? copy_pages_kernel<uint32_t>
                                                     : copy_pages_kernel<uint8_t>;
  Job job{copy.source, copy.target, copy.first_layer, copy.layers};
  for (size_t first = 0; first < copy.pages.size(); first += kLaunchPages) {
    job.page_count = static_cast<int>(std::min<size_t>(copy.pages.size() - first, kLaunchPages));
    std::copy_n(copy.pages.begin() + first, job.page_count, job.pages);
    kernel<<<kBlocks, kThreads, 0, stream>>>(job);
    check(cudaGetLastError(), "launching a page copy");
  }
}

}  // namespace sapwood::cuda
