// Attention for rows that feed one token, with head norms, rotation and the cache write fused in.
// Bound by reading the cache once.
//
// Work: a block takes one DecodePart and up to 8 query heads of one key head. Its warps take turns
// over tiles of 16 positions, each with a softmax of its own, and merge at the end. The last block
// of a row to arrive merges the row's parts.
//
// Memory: keys and values go straight from the cache to registers, as the wide operand of
// transposed products: scores^T = K Q^T and output^T = V^T P^T. The new token joins only in the
// merge, from shared memory, so no read of the cache has to wait for the kernel ahead.
#include "backend/cuda/kernels/cache_codec.cuh"
#include "backend/cuda/kernels/launch.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kTileTokens = 16;
constexpr int kBlockHeads = 8;
constexpr int kMaxWarps = 8;

// A block's share of the problem.
struct Share {
  DecodePart part;
  int kv_head;
  int first_head;
  int heads;
  int first_position;  // of the old positions that the row sees; they end at part.length - 1
  int first_tile;
  int end_tile;

  __device__ Share(const AttentionProblem& problem, DecodePart given) : part(given) {
    const int blocks_per_group = ceil_div(problem.group_size(), kBlockHeads);
    const int skipped_heads = blockIdx.x % blocks_per_group * kBlockHeads;
    kv_head = blockIdx.x / blocks_per_group;
    first_head = kv_head * problem.group_size() + skipped_heads;
    heads = min(kBlockHeads, problem.group_size() - skipped_heads);
    first_position = first_visible(problem.spec, part.length - 1);
    const int base = first_position / kTileTokens;
    const int tiles = ceil_div(part.length - 1, kTileTokens) - base;
    first_tile = base + tiles * part.index / part.count;
    end_tile = base + tiles * (part.index + 1) / part.count;
  }

  __device__ bool has_new_token() const { return part.index == part.count - 1; }

  // Lane i learns the cache row of the tile's position i % 16, or -1 if that is not to be read.
  __device__ int tile_rows(const AttentionProblem& problem, int tile) const {
    const int position = tile * kTileTokens + lane_index() % kTileTokens;
    const bool visible =
        tile < end_tile && position >= first_position && position < part.length - 1;
    return visible ? cache_row(problem, part.slot, kv_head, position) : -1;
  }
};

template <int kHeadSize>
struct Shared {
  static constexpr int kNewKey = kBlockHeads;
  static constexpr int kNewValue = kBlockHeads + 1;
  static constexpr int kStateStride = kHeadSize + 4;

  uint4 heads[kBlockHeads + 2][kHeadSize / 8];
  float peaks[kMaxWarps][kBlockHeads];
  float masses[kMaxWarps][kBlockHeads];

  // Follows this struct in memory: [warps, heads, kStateStride] outputs, not yet divided by mass.
  __device__ float* state(int warp, int head, int head_count) {
    return reinterpret_cast<float*>(this + 1) + (warp * head_count + head) * kStateStride;
  }
};

// Loads a lane's vectors, `kStep` dimensions apart, of the tile's position `token`.
template <int kStep, class Cached, int kCount>
__device__ void load_head(const AttentionProblem& problem, void* plane, int rows, int token,
                          int dimension, Cached (&vectors)[kCount]) {
  const int row = __shfl_sync(kAllLanes, rows, token);
  const Cached* source = cached_vectors<Cached>(problem, plane, row) + dimension / 8;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const bool present = row >= 0 && dimension + index * kStep < problem.spec.head_size;
    vectors[index] = {};
    load_once(vectors[index], source + index * kStep / 8, present);
  }
}

__device__ uint32_t transpose_8x8(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// One warp's running attention. Lane (g, t) keeps heads 2t and 2t + 1.
template <int kHeadSize, class Cached>
struct WarpAttention {
  Cached keys[2][kHeadSize / 32];    // positions g and g + 8; dimensions 32i + 8t on
  Cached values[4][kHeadSize / 64];  // positions 2t, 2t + 1, 2t + 8, 2t + 9; dimensions 64i + 8g on
  float outputs[kHeadSize / 64][4][4] = {};  // [i][j]: dimensions 64i + 8g + 2j and the next
  float peaks[2] = {kNoScore, kNoScore};
  float masses[2] = {};

  __device__ void load_keys(const AttentionProblem& problem, int rows) {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      load_head<32>(problem, problem.keys, rows, lane_index() / 4 + 8 * index, lane_index() % 4 * 8,
                    keys[index]);
    }
  }

  __device__ void load_values(const AttentionProblem& problem, int rows) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int token = lane_index() % 4 * 2 + index % 2 + index / 2 * 8;
      load_head<64>(problem, problem.values, rows, token, lane_index() / 4 * 8, values[index]);
    }
  }

  __device__ void multiply_keys(const uint4 (&query)[kHeadSize / 8], float (&scores)[4]) const {
#pragma unroll
    for (int index = 0; index < kHeadSize / 32; ++index) {
      const uint4 part = query[4 * index + lane_index() % 4];
      const uint4 upper = decode(keys[0][index]);
      const uint4 lower = decode(keys[1][index]);
      multiply_add(scores, {upper.x, lower.x, upper.y, lower.y}, {part.x, part.y});
      multiply_add(scores, {upper.z, lower.z, upper.w, lower.w}, {part.z, part.w});
    }
  }

  __device__ void absorb(const AttentionSpec& spec, int rows, float (&scores)[4]) {
    const unsigned visible = __ballot_sync(kAllLanes, rows >= 0) >> lane_index() / 4;
    float decay[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float upper = visible & 0x001 ? to_logit(spec, scores[head]) : -INFINITY;
      const float lower = visible & 0x100 ? to_logit(spec, scores[head + 2]) : -INFINITY;
      const float peak = fmaxf(peaks[head], warp_reduce<4>(fmaxf(upper, lower), Max{}));
      decay[head] = fast_exp2(peaks[head] - peak);
      scores[head] = fast_exp2(upper - peak);
      scores[head + 2] = fast_exp2(lower - peak);
      peaks[head] = peak;
      masses[head] = masses[head] * decay[head] + scores[head] + scores[head + 2];
    }
    const uint2 weights{transpose_8x8(pack_pair(scores[0], scores[1])),
                        transpose_8x8(pack_pair(scores[2], scores[3]))};
#pragma unroll
    for (int index = 0; index < kHeadSize / 64; ++index) {
      const uint4 vectors[] = {decode(values[0][index]), decode(values[1][index]),
                               decode(values[2][index]), decode(values[3][index])};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto of = [&](int token) { return (&vectors[token].x)[word]; };
        float(&sums)[4] = outputs[index][word];
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          sums[element] *= decay[element % 2];
        }
        multiply_add(sums,
                     {__byte_perm(of(0), of(1), 0x5410), __byte_perm(of(0), of(1), 0x7632),
                      __byte_perm(of(2), of(3), 0x5410), __byte_perm(of(2), of(3), 0x7632)},
                     weights);
      }
    }
  }

  __device__ void publish(Shared<kHeadSize>& shared, int head_count) const {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int head = lane_index() % 4 * 2 + own;
      const float mass = warp_reduce<4>(masses[own], Sum{});
      if (lane_index() < 4) {
        shared.peaks[warp_index()][head] = peaks[own];
        shared.masses[warp_index()][head] = mass;
      }
      if (head < head_count) {
        float* state = shared.state(warp_index(), head, head_count) + lane_index() / 4 * 8;
#pragma unroll
        for (int index = 0; index < kHeadSize / 64; ++index) {
          const auto& sums = outputs[index];
          Octet{{sums[0][own], sums[0][own + 2], sums[1][own], sums[1][own + 2]},
                {sums[2][own], sums[2][own + 2], sums[3][own], sums[3][own + 2]}}
              .store(state + 64 * index);
        }
      }
    }
  }
};

// A softmax over outputs that have already been summed in pieces.
struct Merged {
  Octet output;
  float peak = kNoScore;
  float mass = 0;

  __device__ void add(const Octet& piece, float piece_peak, float piece_mass) {
    const float higher = fmaxf(peak, piece_peak);
    const float decay = fast_exp2(peak - higher);
    const float weight = fast_exp2(piece_peak - higher);
    output = output * decay + piece * weight;
    mass = mass * decay + piece_mass * weight;
    peak = higher;
  }

  __device__ Octet normalized() const { return output * (mass > 0 ? __fdividef(1, mass) : 0); }
};

// Brings the block's query heads and the new key and value to shared memory, and caches the latter.
template <class Cached, int kHeadSize>
__device__ void prepare_heads(const AttentionProblem& problem, const Share& share, int new_row,
                              Shared<kHeadSize>& shared) {
  constexpr int kLanes = kHeadSize / 8;
  const AttentionSpec& spec = problem.spec;
  const int dimension = threadIdx.x % kLanes * 8;
  const int vectors = share.heads + 2;
  for (int first = warp_index() * kWarpSize; first < vectors * kLanes; first += blockDim.x) {
    const int index = (first + lane_index()) / kLanes;
    const int plane = index - share.heads;  // 0: the key, 1: the value
    const int head = plane < 0 ? share.first_head + index
                               : spec.query_heads + plane * spec.kv_heads + share.kv_head;
    const uint4 vector =
        RawHead<kHeadSize>(problem, share.part.row, index < vectors ? head : -1, dimension)
            .finish(spec);
    if (index >= vectors) {
      continue;
    }
    if (plane < 0) {
      shared.heads[index][dimension / 8] = vector;
      continue;
    }
    const Cached cached = encode<Cached>(vector);
    shared.heads[kBlockHeads + plane][dimension / 8] = decode(cached);
    if (share.has_new_token() && dimension < spec.head_size) {
      void* target = plane == 0 ? problem.keys : problem.values;
      cached_vectors<Cached>(problem, target, new_row)[dimension / 8] = cached;
    }
  }
}

// Merges the warps, the new token and the sink, into the output or else into this part's workspace.
template <int kHeadSize>
__device__ void merge_warps(const AttentionProblem& problem, const Share& share,
                            const DecodeWorkspace& workspace, Shared<kHeadSize>& shared) {
  constexpr int kLanes = kHeadSize / 8;
  const AttentionSpec& spec = problem.spec;
  const int vector = threadIdx.x % kLanes;
  for (int first = warp_index() * kWarpSize; first < share.heads * kLanes; first += blockDim.x) {
    const int index = (first + lane_index()) / kLanes;
    const int own = min(index, share.heads - 1);
    const int head = share.first_head + own;
    Merged merged;
    if (share.has_new_token()) {
      const Octet products = Octet::unpack(shared.heads[own][vector]) *
                             Octet::unpack(shared.heads[shared.kNewKey][vector]);
      const float logit = to_logit(spec, warp_reduce<1, kLanes>(products.total(), Sum{}));
      merged = {Octet::unpack(shared.heads[shared.kNewValue][vector]), logit, 1};
      if (spec.sinks != nullptr) {
        merged.add({}, spec.sinks[head] * kLog2E, 1);
      }
    }
    const int warps = blockDim.x / kWarpSize;
    float peak = kNoScore;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      peak = fmaxf(peak, warp < warps ? shared.peaks[warp][own] : kNoScore);
    }
    Octet output;
    float mass = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      const float weight = fast_exp2(shared.peaks[warp][own] - peak);
      output = output + Octet::load(shared.state(warp, own, share.heads) + 8 * vector) * weight;
      mass += shared.masses[warp][own] * weight;
    }
    merged.add(output, peak, mass);
    if (index >= share.heads || 8 * vector >= spec.head_size) {
      continue;
    }
    if (share.part.count == 1) {
      vector_at<uint4>(output_head(problem, share.part.row, head) + 8 * vector) =
          merged.normalized().pack();
      continue;
    }
    const int64_t place = blockIdx.y * spec.query_heads + head;
    merged.normalized().store(workspace.outputs + place * spec.head_size + 8 * vector);
    if (vector == 0) {
      workspace.log_masses[place] = merged.peak + __log2f(merged.mass);
    }
  }
}

__device__ void merge_parts(const AttentionProblem& problem, const Share& share,
                            const DecodeWorkspace& workspace) {
  const AttentionSpec& spec = problem.spec;
  const int vectors = spec.head_size / 8;
  for (int index = threadIdx.x; index < share.heads * vectors; index += blockDim.x) {
    const int head = share.first_head + index / vectors;
    const int dimension = index % vectors * 8;
    Merged merged;
#pragma unroll 4
    for (int part = 0; part < share.part.count; ++part) {
      const int64_t place = (blockIdx.y - share.part.index + part) * spec.query_heads + head;
      const float4* piece =
          &vector_at<float4>(workspace.outputs + place * spec.head_size + dimension);
      merged.add({__ldcg(piece), __ldcg(piece + 1)}, __ldcg(workspace.log_masses + place), 1);
    }
    vector_at<uint4>(output_head(problem, share.part.row, head) + dimension) =
        merged.normalized().pack();
  }
}

// At small batches memory is idle while a block waits, so it asks for its later tiles too.
template <class Cached>
__device__ void hint_tiles(const AttentionProblem& problem, const Share& share, int first_tile) {
  const int warps = blockDim.x / kWarpSize;
  const int run = min(kTileTokens, 1 << problem.page_shift);
#pragma unroll 4
  for (int tile = first_tile; tile < min(share.end_tile, first_tile + 4 * warps); tile += warps) {
    const int row = share.tile_rows(problem, tile);
    if (row >= 0 && lane_index() % run == 0) {
      void* plane = lane_index() < kTileTokens ? problem.keys : problem.values;
      prefetch_to_l2(cached_vectors<Cached>(problem, plane, row),
                     run * problem.spec.head_size / 8 * sizeof(Cached));
    }
  }
}

template <int kHeadSize, class Cached>
__global__ void __maxnreg__(kHeadSize == 64    ? 128
                            : kHeadSize == 128 ? 168
                                               : 255)
    decode_attention_kernel(const __grid_constant__ AttentionProblem problem,
                            DecodeWorkspace workspace, bool hints) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  const DecodePart part = workspace.parts[blockIdx.y];
  if (part.count == 0) {
    return;
  }
  const Share share(problem, part);
  const int warps = blockDim.x / kWarpSize;
  int tile = share.first_tile + warp_index();
  int rows = share.tile_rows(problem, tile);
  int next_rows = share.tile_rows(problem, tile + warps);
  const int new_row = cache_row(problem, part.slot, share.kv_head, part.length - 1);
  WarpAttention<kHeadSize, Cached> attention;
  attention.load_keys(problem, rows);
  attention.load_values(problem, rows);
  hint_head_norms(problem.spec);
  if (hints) {
    hint_tiles<Cached>(problem, share, tile + warps);
  }

  await_inputs();
  prepare_heads<Cached>(problem, share, new_row, shared);
  __syncthreads();
  const auto& query = shared.heads[min(lane_index() / 4, share.heads - 1)];
  for (; tile < share.end_tile; tile += warps) {
    const int later_rows = share.tile_rows(problem, tile + 2 * warps);
    float scores[4] = {};
    attention.multiply_keys(query, scores);
    attention.load_keys(problem, next_rows);
    attention.absorb(problem.spec, rows, scores);
    attention.load_values(problem, next_rows);
    rows = next_rows;
    next_rows = later_rows;
  }
  attention.publish(shared, share.heads);
  __syncthreads();
  merge_warps(problem, share, workspace, shared);
  if (part.count > 1 &&
      is_last_to_arrive(workspace.arrivals + part.row * gridDim.x + blockIdx.x, part.count)) {
    merge_parts(problem, share, workspace);
  }
}

}  // namespace

void attend_single_rows(const Queue& queue, const AttentionProblem& problem,
                        const DecodeWorkspace& workspace) {
  const int rows = problem.batch.shape.single_rows;
  const int head_blocks = problem.spec.kv_heads * ceil_div(problem.group_size(), kBlockHeads);
  // The more blocks there are, the less each is worth dividing among warps.
  const int load = rows * head_blocks / queue.multiprocessors;
  const bool is_small = load < 1;
  const int warps = is_small ? kMaxWarps : load < 16 ? 4 : 2;
  with_cache_format(problem, [&](auto head_size, auto cached) {
    using Layout = Shared<head_size>;
    const int states = warps * std::min(problem.group_size(), kBlockHeads);
    const Grid grid{
        .blocks = dim3(head_blocks, decode_part_count(rows)),
        .threads = warps * kWarpSize,
        .shared_bytes =
            static_cast<int>(sizeof(Layout) + states * Layout::kStateStride * sizeof(float)),
        .shares_multiprocessor = is_small,
    };
    launch(queue, decode_attention_kernel<head_size, decltype(cached)>, grid, problem, workspace,
           is_small);
  });
}

}  // namespace sapwood::cuda
