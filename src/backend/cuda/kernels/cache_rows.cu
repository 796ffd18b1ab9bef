// Writes the keys and values of rows that feed several tokens to the cache: one block for each
// token, bound by memory bandwidth. What an 8-bit cache keeps of them also replaces them in `qkv`,
// so that it is widened once and not for every tile of queries.
#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/launch.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;

// The copy engine reads whole pages, and a weight of zero does not cancel a NaN. So a row's last
// token clears the values from there to the end of its page.
template <class Cached>
__device__ void clear_page_end(const AttentionProblem& problem, int slot, int end) {
  const int unused = -end & ((1 << problem.page_shift) - 1);
  for (int kv_head = warp_index(); unused > 0 && kv_head < problem.spec.kv_heads;
       kv_head += kThreads / kWarpSize) {
    Cached* first =
        cached_vectors<Cached>(problem, problem.values, cache_row(problem, slot, kv_head, end));
    for (int index = lane_index(); index < unused * problem.spec.head_size / 8;
         index += kWarpSize) {
      first[index] = {};
    }
  }
}

template <int kHeadSize, class Cached>
__global__ void __launch_bounds__(kThreads)
    cache_rows_kernel(const __grid_constant__ AttentionProblem problem) {
  constexpr int kLanes = kHeadSize / 8;
  take_turn();
  const AttentionSpec& spec = problem.spec;
  const int token = problem.batch.shape.single_rows + blockIdx.x;
  const int slot = problem.batch.token_slots[token];
  const int position = problem.batch.positions[token];
  const int dimension = threadIdx.x % kLanes * 8;
  const int heads = problem.places.holds(position) ? 2 * spec.kv_heads : 0;
  for (int first = 0; first < heads; first += kThreads / kLanes) {
    const int index = first + threadIdx.x / kLanes;
    const bool present = index < heads;
    const int row =
        cache_row(problem, slot, index % spec.kv_heads, problem.places.before(position));
    const uint4 vector =
        RawHead<kHeadSize>(problem, token, present ? spec.query_heads + index : -1, dimension)
            .finish(spec);
    __syncwarp();  // a lane may overwrite what its partner in the rotation has read
    if (present && dimension < spec.head_size) {
      void* plane = index < spec.kv_heads ? problem.keys : problem.values;
      const Cached cached = encode<Cached>(problem.codec, index >= spec.kv_heads, vector);
      cached_vectors<Cached>(problem, plane, row)[dimension / 8] = cached;
      if constexpr (kIsCoded<Cached>) {
        Bf16* head = row_of<Bf16>(problem.qkv, token) + (spec.query_heads + index) * spec.head_size;
        vector_at<uint4>(head + dimension) = decode(problem.codec, cached);
      }
    }
  }
  if (position + 1 == problem.batch.state.lengths[slot]) {
    clear_page_end<Cached>(problem, slot, problem.places.through(position));
  }
}

}  // namespace

void cache_long_rows(const Queue& queue, const AttentionProblem& problem) {
  const BatchShape& shape = problem.batch.shape;
  const Grid grid{.blocks = dim3(shape.tokens - shape.single_rows),
                  .threads = kThreads,
                  .shares_multiprocessor = false};
  with_cache_format(problem, [&](auto head_size, auto cached) {
    launch(queue, cache_rows_kernel<head_size, decltype(cached)>, grid, problem);
  });
}

}  // namespace sapwood::cuda
