// What happens to a token before it attends or is scored: norms, rotation, and the write to the
// cache. Bound by memory.
//
// Work: a warp takes one token, in 16-byte vectors. The first layer of blocks caches its row, and
// each further layer rotates some of its queries.
#include "backend/cuda/kernels/latent.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRotaryLanes = kLatentRotarySize / 8;
constexpr int kRotationRounds = 4;
constexpr int kWarpHeads = kRotationRounds * kWarpSize / kRotaryLanes;

__device__ int own_token() {
  return blockIdx.x * kWarps + warp_index();
}

__device__ Octet load_octet(const Tensor& rows, int token, int column) {
  return rows.dtype == DType::kF32
             ? Octet::load(row_at<float>(rows, token) + column)
             : Octet::unpack(vector_at<uint4>(row_at<Bf16>(rows, token) + column));
}

template <class Function>
__device__ Octet each(const Octet& values, Function function) {
  const auto four = [&](float4 part) {
    return float4{function(part.x), function(part.y), function(part.z), function(part.w)};
  };
  return {four(values.low), four(values.high)};
}

// Rotates vectors that eight adjacent lanes hold.
class Rotation {
 public:
  __device__ Rotation(const Tensor& angles, int token) {
    const float* cosines = row_at<float>(angles, token) + lane_index() % kPairLanes * 8;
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
  Bf16* row = row_at<Bf16>(queries, own_token());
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

__global__ void __launch_bounds__(kWarps* kWarpSize)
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
  const int64_t row = problem.rows_of(token)[problem.batch.positions[token]];
  const int column = 8 * lane_index();
  Bf16* target = static_cast<Bf16*>(problem.plane) + row * spec.row_size() + column;
  constexpr int kHalf = kLatentSize / 2;
  const Octet low_scale = Octet::load(spec.latent_norm.scale + column);
  const Octet high_scale = Octet::load(spec.latent_norm.scale + kHalf + column);

  take_turn();
  const Octet low = load_octet(rows, token, column);
  const Octet high = load_octet(rows, token, kHalf + column);
  if (spec.rotary_size > 0) {
    const Octet key = load_octet(rows, token, kLatentSize + column % kLatentRotarySize);
    const uint4 rotated = Rotation(angles, token)(key).pack();
    if (column < kLatentRotarySize) {
      vector_at<uint4>(target + kLatentSize) = rotated;
    }
  }
  const float squares = warp_reduce((low * low + high * high).total(), Sum{});
  const float factor = rsqrtf(squares / kLatentSize + spec.latent_norm.epsilon);
  vector_at<uint4>(target) = (low * low_scale * factor).pack();
  vector_at<uint4>(target + kHalf) = (high * high_scale * factor).pack();
}

__device__ Bf16* member_at(const IndexProblem& problem, int64_t row) {
  return static_cast<Bf16*>(problem.member_plane) + row * 2 * kIndexHeadSize;
}

__device__ Bf16* key_at(const IndexProblem& problem, CacheRows rows, int pool) {
  return static_cast<Bf16*>(problem.key_plane) + problem.key_row(rows, pool) * kIndexHeadSize;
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
  Octet key = load_octet(problem.keys, token, column);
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
        (lane_index() < kLanes ? key : load_octet(problem.gates, token, column)).pack();
  } else if (lane_index() < kLanes) {
    vector_at<uint4>(key_at(problem, rows, position) + column) = key.pack();
  }
}

// A block for each token, and a thread for each dimension.
__global__ void pool_index_keys_kernel(const __grid_constant__ IndexProblem problem) {
  take_turn();
  const int members = problem.spec.sparsity.pool_tokens;
  const int first = problem.batch.positions[blockIdx.x] + 1 - members;
  if (first % members != 0) {
    return;
  }
  const CacheRows rows = problem.rows_of(blockIdx.x);
  float peak = kNoScore;
  float total = 0;
  float sum = 0;
#pragma unroll 4
  for (int member = 0; member < members; ++member) {
    const Bf16* stored = member_at(problem, rows[first + member]) + threadIdx.x;
    const float logit = __bfloat162float(stored[kIndexHeadSize]) +
                        problem.spec.pool_bias[member * kIndexHeadSize + threadIdx.x];
    const float higher = fmaxf(peak, logit);
    const float decay = __expf(peak - higher);
    const float weight = __expf(logit - higher);
    total = total * decay + weight;
    sum = sum * decay + weight * __bfloat162float(*stored);
    peak = higher;
  }
  key_at(problem, rows, first / members)[threadIdx.x] = __float2bfloat16(sum / total);
}

Grid grid_for(int tokens, int rotated_heads) {
  return {.blocks = dim3(ceil_div(tokens, kWarps), 1 + ceil_div(rotated_heads, kWarpHeads)),
          .threads = kWarps * kWarpSize};
}

}  // namespace

void cache_latents(const Queue& queue, const LatentProblem& problem, Tensor rows, Tensor angles) {
  launch(queue, cache_latents_kernel,
         grid_for(rows.rows, problem.rotary_queries.columns / kLatentRotarySize), problem, rows,
         angles);
}

void cache_index_keys(const Queue& queue, const IndexProblem& problem) {
  const int tokens = problem.keys.rows;
  launch(queue, cache_index_keys_kernel,
         grid_for(tokens, problem.spec.rotary_size > 0 ? problem.spec.heads : 0), problem);
  if (problem.spec.pools()) {
    launch(queue, pool_index_keys_kernel, {dim3(tokens), kIndexHeadSize}, problem);
  }
}

}  // namespace sapwood::cuda
