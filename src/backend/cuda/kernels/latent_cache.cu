// What happens to a token before it attends or is scored: norms, rotation, and the write to the
// cache. Bound by memory.
//
// Work: a warp takes one token, in 16-byte vectors. The first layer of blocks caches its row, and
// each further layer rotates some of its queries.
#include <cuda_fp8.h>

#include "backend/cuda/kernels/latent.cuh"
#include "ops/tree_mask.h"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRotaryLanes = kLatentRotarySize / 8;
constexpr int kRotationRounds = 4;
constexpr int kWarpHeads = kRotationRounds * kWarpSize / kRotaryLanes;

__device__ int own_token() {
  return blockIdx.x * kWarps + warp_index();
}

// Eight adjacent values of a row, as they were loaded.
template <class Element>
class Packet {
 public:
  __device__ Packet(const Tensor& rows, int token, int column)
      : stored_(vector_at<Stored>(row_of<Element>(rows, token) + column)) {}

  __device__ Octet values() const {
    if constexpr (std::is_same_v<Stored, Octet>) {
      return stored_;
    } else {
      return Octet::unpack(stored_);
    }
  }

 private:
  using Stored = std::conditional_t<std::is_same_v<Element, float>, Octet, uint4>;

  Stored stored_;
};

template <class Function>
__device__ Octet each(const Octet& left, const Octet& right, Function function) {
  const auto four = [&](float4 first, float4 second) {
    return float4{function(first.x, second.x), function(first.y, second.y),
                  function(first.z, second.z), function(first.w, second.w)};
  };
  return {four(left.low, right.low), four(left.high, right.high)};
}

template <class Function>
__device__ Octet each(const Octet& values, Function function) {
  return each(values, values, [&](float value, float) { return function(value); });
}

// Sixteen adjacent lanes hold a group, and each has its own codes.
struct ScaledCodes {
  static constexpr int kLanes = kScaleGroup / 8;

  __device__ explicit ScaledCodes(const Octet& values) {
    float largest = 0;
    each(values, [&](float value) { return largest = fmaxf(largest, fabsf(value)); });
    scale = scale_for(warp_reduce<1, kLanes>(largest, Max{}));
    const Octet scaled = values * (1 / scale);
    codes = {__nv_fp8x4_e4m3(scaled.low).__x, __nv_fp8x4_e4m3(scaled.high).__x};
  }

  __device__ void store(std::byte* code_place, std::byte* scale_place) const {
    vector_at<uint2>(code_place) = codes;
    if (lane_index() % kLanes == 0) {
      vector_at<float>(scale_place) = scale;
    }
  }

  uint2 codes;
  float scale;
};

// Rotates vectors that eight adjacent lanes hold.
class Rotation {
 public:
  __device__ Rotation(const Tensor& angles, int token) {
    const float* cosines = row_of<float>(angles, token) + lane_index() % kPairLanes * 8;
    cosines_ = Octet::load(cosines);
    sines_ = Octet::load(cosines + 8 * kPairLanes) * (lane_index() & kPairLanes ? 1.0F : -1.0F);
  }

  __device__ Octet operator()(const Octet& own) const {
    const auto across = [](float value) { return __shfl_xor_sync(kAllLanes, value, kPairLanes); };
    return own * cosines_ + each(own, across) * sines_;
  }

 private:
  static constexpr int kPairLanes = kRotaryLanes / 2;

  Octet cosines_;
  Octet sines_;
};

__device__ void rotate_queries(const Tensor& queries, int head_size, const Tensor& angles) {
  const Rotation rotate(angles, own_token());
  const int first_head = (blockIdx.y - 1) * kWarpHeads + lane_index() / kRotaryLanes;
  const auto column = [&](int round) {
    return (first_head + round * kWarpSize / kRotaryLanes) * head_size +
           lane_index() % kRotaryLanes * 8;
  };
  Bf16* row = row_of<Bf16>(queries, own_token());
  uint4 vectors[kRotationRounds];
#pragma unroll
  for (int round = 0; round < kRotationRounds; ++round) {
    vectors[round] =
        column(round) < queries.columns ? vector_at<uint4>(row + column(round)) : uint4{};
  }
#pragma unroll
  for (int round = 0; round < kRotationRounds; ++round) {
    const uint4 rotated = rotate(Octet::unpack(vectors[round])).pack();
    if (column(round) < queries.columns) {
      vector_at<uint4>(row + column(round)) = rotated;
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, sizeof(Element) == 2 ? 12 : 8)
    cache_latents_kernel(const __grid_constant__ LatentProblem problem, Tensor rows,
                         Tensor angles) {
  const LatentAttentionSpec& spec = problem.spec;
  const int token = own_token();
  if (token >= rows.rows) {
    return;
  }
  if (blockIdx.y > 0) {
    take_turn();
    rotate_queries(problem.rotary_queries, kLatentRotarySize, angles);
    return;
  }
  constexpr int kHalf = kLatentSize / 2;
  const int column = 8 * lane_index();
  const CacheRows cache_rows = problem.rows_of(token);
  const int position = problem.batch.positions[token];
  if (token == 0 && column == 0) {
    prefetch_to_l2(spec.latent_norm.scale, kLatentSize * sizeof(float));
  }

  release_successor();
  if (column == 0) {  // only a hint, so it does no harm if the row is still being written
    prefetch_to_l2(row_of<Element>(rows, token), spec.row_size() * sizeof(Element));
  }

  // Every load is under way before any is waited for.
  await_inputs();
  if (!problem.places.holds(position)) {
    return;
  }
  const bool rotates = spec.rotary_size > 0;
  const Packet<Element> low(rows, token, column);
  const Packet<Element> high(rows, token, kHalf + column);
  const Packet<Element> key(rows, token, (rotates ? kLatentSize : 0) + column % kLatentRotarySize);
  const int64_t row = cache_rows[problem.places.before(position)];
  Bf16* target = static_cast<Bf16*>(problem.plane) + row * spec.row_size() + column;
  std::byte* packed = problem.packed_row(row);
  if (rotates) {
    const uint4 rotated = Rotation(angles, token)(key.values()).pack();
    if (column < kLatentRotarySize) {
      (problem.packed ? vector_at<uint4>(packed + problem.packing().rotary_offset() + 2 * column)
                      : vector_at<uint4>(target + kLatentSize)) = rotated;
    }
  }
  const float squares = (low.values() * low.values() + high.values() * high.values()).total();
  const float factor = rsqrtf(warp_reduce(squares, Sum{}) / kLatentSize + spec.latent_norm.epsilon);
  const auto store = [&](const Packet<Element>& given, int first) {
    const Octet values =
        given.values() * Octet::load(spec.latent_norm.scale + first + column) * factor;
    if (problem.packed) {
      ScaledCodes(values).store(
          packed + first + column,
          packed + problem.packing().scales_offset() + (first + column) / kScaleGroup * 4);
    } else {
      vector_at<uint4>(target + first) = values.pack();
    }
  };
  store(low, 0);
  store(high, kHalf);
}

__device__ Bf16* member_at(const IndexProblem& problem, int64_t row) {
  return static_cast<Bf16*>(problem.member_plane) + row * 2 * kIndexHeadSize;
}

// Both halves of the warp hold the key, and store the same bytes.
__device__ void store_key(const IndexProblem& problem, int number, const Octet& key) {
  const int column = lane_index() * 8 % kIndexHeadSize;
  std::byte* plane = problem.key_plane;
  if (problem.packed) {
    ScaledCodes(key).store(plane + problem.packing().codes_offset(number) + column,
                           plane + problem.packing().scales_offset(number));
  } else {
    vector_at<uint4>(plane + (int64_t{number} * kIndexHeadSize + column) * sizeof(Bf16)) =
        key.pack();
  }
}

// Both halves of a warp compute the key. With pools, the upper one stores the gate instead.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    cache_index_keys_kernel(const __grid_constant__ IndexProblem problem) {
  constexpr int kLanes = kIndexHeadSize / 8;
  const IndexerSpec& spec = problem.spec;
  const int token = own_token();
  take_turn();
  if (token >= problem.keys.rows) {
    return;
  }
  if (blockIdx.y > 0) {
    rotate_queries(problem.queries, kIndexHeadSize, problem.angles);
    return;
  }
  const auto mean = [](const Octet& values) {
    return warp_reduce<1, kLanes>(values.total(), Sum{}) / kIndexHeadSize;
  };
  const int column = lane_index() % kLanes * 8;
  Octet key = Octet::load(row_of<float>(problem.keys, token) + column);
  key = each(key, [center = mean(key)](float value) { return value - center; });
  key = key * Octet::load(spec.key_norm.scale + column) *
            rsqrtf(mean(key * key) + spec.key_norm.epsilon) +
        Octet::load(spec.key_bias + column);
  if (spec.rotary_size > 0) {
    const Octet rotated = Rotation(problem.angles, token)(key);
    key = column < kLatentRotarySize ? rotated : key;
  }
  const CacheRows rows = problem.rows_of(token);
  const int position = problem.batch.positions[token];
  if (spec.pools()) {
    vector_at<uint4>(member_at(problem, rows[position]) + 8 * lane_index()) =
        (lane_index() < kLanes ? key : Octet::load(row_of<float>(problem.gates, token) + column))
            .pack();
  } else {
    store_key(problem, problem.key_number(rows, position), key);
  }
}

// Of a pool of the path, in both halves of a warp.
__device__ Octet pooled_key(const IndexProblem& problem, CacheRows rows, TreeMask path, int pool) {
  const int members = problem.spec.sparsity.pool_tokens;
  const int column = lane_index() * 8 % kIndexHeadSize;
  const auto stored = [&](int member, int offset) {
    const int row = rows[path.position_of(pool * members + member)];
    return Octet::unpack(vector_at<uint4>(member_at(problem, row) + offset + column));
  };
  const auto logits = [&](int member) {
    return stored(member, kIndexHeadSize) +
           Octet::load(problem.spec.pool_bias + member * kIndexHeadSize + column);
  };
  Octet peaks = logits(0);
#pragma unroll 4
  for (int member = 1; member < members; ++member) {
    peaks = each(peaks, logits(member), Max{});
  }
  Octet totals;
  Octet sums;
#pragma unroll 4
  for (int member = 0; member < members; ++member) {
    const Octet weights =
        each(logits(member), peaks, [](float logit, float peak) { return __expf(logit - peak); });
    totals = totals + weights;
    sums = sums + weights * stored(member, 0);
  }
  return each(sums, totals, [](float sum, float total) { return sum / total; });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    pool_index_keys_kernel(const __grid_constant__ IndexProblem problem) {
  take_turn();
  const int token = own_token();
  if (token >= problem.batch.shape.tokens) {
    return;
  }
  const int position = problem.batch.positions[token];
  if ((position + 1) % problem.spec.sparsity.pool_tokens == 0) {
    const CacheRows rows = problem.rows_of(token);
    const int pool = position >> problem.pool_shift;
    store_key(problem, problem.key_number(rows, pool), pooled_key(problem, rows, {position}, pool));
  }
}

// The key of a pool of the path, as it would be read back if the path were cached in order.
__device__ uint4 moved_key(const IndexProblem& problem, CacheRows rows, TreeMask path, int pool) {
  if (problem.spec.pools()) {
    const Octet key = pooled_key(problem, rows, path, pool);
    const ScaledCodes scaled(key);
    return problem.packed ? widen_scaled(scaled.codes, scaled.scale) : key.pack();
  }
  const int number = problem.key_number(rows, path.position_of(pool));
  const int column = lane_index() * 8 % kIndexHeadSize;
  const std::byte* plane = problem.key_plane;
  if (problem.packed) {
    return widen_scaled(vector_at<uint2>(plane + problem.packing().codes_offset(number) + column),
                        vector_at<float>(plane + problem.packing().scales_offset(number)));
  }
  return vector_at<uint4>(plane + (int64_t{number} * kIndexHeadSize + column) * sizeof(Bf16));
}

// A block for each token and a warp for each pool, whose halves take the heads in turn.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    score_moved_pools_kernel(const __grid_constant__ IndexProblem problem, int first_token,
                             Tensor scores) {
  constexpr int kLanes = kIndexHeadSize / 8;
  const IndexerSpec& spec = problem.spec;
  const int token = first_token + blockIdx.x;
  const TreeMask path = TreeMask::of(problem.batch, token);
  const int pools =
      spec.sparsity.leaves_out(path.depth()) ? spec.sparsity.finished_pools(path.depth()) : 0;
  const Bf16* queries = row_of<Bf16>(problem.queries, token) + lane_index() % kLanes * 8;
  take_turn();
  for (int pool = (path.unmoved() >> problem.pool_shift) + warp_index(); pool < pools;
       pool += kWarps) {
    const Octet key = Octet::unpack(moved_key(problem, problem.rows_of(token), path, pool));
    float score = 0;
#pragma unroll 8
    for (int first = 0; first < spec.heads; first += 2) {
      const int wanted = first + lane_index() / kLanes;
      const int head = min(wanted, spec.heads - 1);
      const Octet query = Octet::unpack(vector_at<uint4>(queries + head * kIndexHeadSize));
      const float product = warp_reduce<1, kLanes>((query * key).total(), Sum{});
      score += head == wanted ? row_of<float>(problem.weights, token)[head] * fmaxf(product, 0) : 0;
    }
    row_of<float>(scores, blockIdx.x)[pool] = warp_reduce<kLanes>(score, Sum{});
  }
}

Grid grid_for(int tokens, int rotated_heads) {
  return {.blocks = dim3(ceil_div(tokens, kWarps), 1 + ceil_div(rotated_heads, kWarpHeads)),
          .threads = kWarps * kWarpSize};
}

}  // namespace

void cache_latents(const Queue& queue, const LatentProblem& problem, Tensor rows, Tensor angles) {
  Grid grid = grid_for(rows.rows, problem.rotary_queries.columns / kLatentRotarySize);
  grid.shares_multiprocessor = rows.rows <= kWarps * queue.multiprocessors;  // many gain from L1
  launch(queue,
         rows.dtype == DType::kF32 ? cache_latents_kernel<float> : cache_latents_kernel<Bf16>, grid,
         problem, rows, angles);
}

void cache_index_keys(const Queue& queue, const IndexProblem& problem) {
  const int tokens = problem.keys.rows;
  launch(queue, cache_index_keys_kernel,
         grid_for(tokens, problem.spec.rotary_size > 0 ? problem.spec.heads : 0), problem);
}

void pool_index_keys(const Queue& queue, const IndexProblem& problem) {
  launch(queue, pool_index_keys_kernel, grid_for(problem.batch.shape.tokens, 0), problem);
}

void score_moved_pools(const Queue& queue, const IndexProblem& problem, int first_token,
                       Tensor scores) {
  launch(queue, score_moved_pools_kernel, grid_for(scores.rows * kWarps, 0), problem, first_token,
         scores);
}

}  // namespace sapwood::cuda
