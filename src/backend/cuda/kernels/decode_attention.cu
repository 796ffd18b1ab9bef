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

constexpr int kTileTokens = kDecodeTileTokens;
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
  int own_chunk_tile;  // the first of the new token's dual chunk, or 0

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
    const DualChunk& chunks = problem.spec.chunks;
    own_chunk_tile = chunks ? (chunks.span_end(part.length - 1) - chunks.period) / kTileTokens : 0;
  }

  // Which rotation of the queries a tile's keys meet, counted from the first that queries have.
  __device__ int query_set(const AttentionSpec& spec, int tile) const {
    return (tile < own_chunk_tile) + (tile < own_chunk_tile - spec.chunks.period / kTileTokens);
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

constexpr int query_sets(const AttentionSpec& spec) {
  return spec.chunks ? DualChunk::kQueryRotations : 1;
}

// Followed in memory by the queries, [sets, kBlockHeads], and then by the warps' outputs, not yet
// divided by mass: [warps, heads, kStateStride].
template <int kHeadSize>
struct Shared {
  using Head = uint4[kHeadSize / 8];
  static constexpr int kStateStride = kHeadSize + 4;

  static int bytes(const AttentionSpec& spec, int states) {
    return sizeof(Shared) + query_sets(spec) * kBlockHeads * sizeof(Head) +
           states * kStateStride * sizeof(float);
  }

  __device__ Head& query(int set, int head) {
    return reinterpret_cast<Head*>(this + 1)[set * kBlockHeads + head];
  }

  __device__ float* state(const AttentionSpec& spec, int warp, int head, int head_count) {
    return reinterpret_cast<float*>(query(query_sets(spec), 0)) +
           (warp * head_count + head) * kStateStride;
  }

  Head new_token[2];  // its key and value
  float peaks[kMaxWarps][kBlockHeads];
  float masses[kMaxWarps][kBlockHeads];
};

// How kLanes lanes deal out the vectors of a cached head, kCount to each. Codes go two vectors at a
// time if there are enough, so that a load is 16 bytes wide.
template <class Cached, int kLanes, int kCount>
struct DealtHead {
  static constexpr int kRun = kIsCoded<Cached> && kCount > 1 ? 2 : 1;

  __device__ static int vector(int lane, int index) {
    return (index / kRun * kLanes + lane) * kRun + index % kRun;
  }

  // Of the tile's position `token`.
  __device__ void load(const AttentionProblem& problem, void* plane, int rows, int token,
                       int lane) {
    const int row = __shfl_sync(kAllLanes, rows, token);
    const Cached* source = cached_vectors<Cached>(problem, plane, row) + vector(lane, 0);
#pragma unroll
    for (int index = 0; index < kCount; index += kRun) {
      const bool present = row >= 0 && 8 * vector(lane, index) < problem.spec.head_size;
      runs[index / kRun] = {};
      load_once(runs[index / kRun], reinterpret_cast<const Run*>(source + vector(0, index)),
                present);
    }
  }

  __device__ uint4 at(const CacheCodec& codec, int index) const {
    if constexpr (kRun == 2) {
      const uint4 run = runs[index / 2];
      return decode(codec, index % 2 == 0 ? uint2{run.x, run.y} : uint2{run.z, run.w});
    } else {
      return decode(codec, runs[index]);
    }
  }

  using Run = std::conditional_t<kRun == 2, uint4, Cached>;
  Run runs[kCount / kRun];
};

__device__ uint32_t transpose_8x8(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// One warp's running attention. Lane (g, t) keeps heads 2t and 2t + 1.
template <int kHeadSize, class Cached>
struct WarpAttention {
  using Key = DealtHead<Cached, 4, kHeadSize / 32>;    // among the lanes t
  using Value = DealtHead<Cached, 8, kHeadSize / 64>;  // among the lanes g

  Key keys[2];                               // positions g and g + 8
  Value values[4];                           // positions 2t, 2t + 1, 2t + 8, 2t + 9
  float outputs[kHeadSize / 64][4][4] = {};  // [i][j]: dimensions 2j and 2j + 1 of its vector i
  float peaks[2] = {kNoScore, kNoScore};
  float masses[2] = {};

  __device__ void load_keys(const AttentionProblem& problem, int rows) {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      keys[index].load(problem, problem.keys, rows, lane_index() / 4 + 8 * index, lane_index() % 4);
    }
  }

  __device__ void load_values(const AttentionProblem& problem, int rows) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int token = lane_index() % 4 * 2 + index % 2 + index / 2 * 8;
      values[index].load(problem, problem.values, rows, token, lane_index() / 4);
    }
  }

  __device__ void multiply_keys(const CacheCodec& codec, const uint4 (&query)[kHeadSize / 8],
                                float (&scores)[4]) const {
#pragma unroll
    for (int index = 0; index < kHeadSize / 32; ++index) {
      const uint4 part = query[Key::vector(lane_index() % 4, index)];
      const uint4 upper = keys[0].at(codec, index);
      const uint4 lower = keys[1].at(codec, index);
      multiply_add(scores, {upper.x, lower.x, upper.y, lower.y}, {part.x, part.y});
      multiply_add(scores, {upper.z, lower.z, upper.w, lower.w}, {part.z, part.w});
    }
  }

  __device__ void absorb(const AttentionSpec& spec, const CacheCodec& codec, int rows,
                         float (&scores)[4]) {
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
      const uint4 vectors[] = {values[0].at(codec, index), values[1].at(codec, index),
                               values[2].at(codec, index), values[3].at(codec, index)};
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

  __device__ void publish(const AttentionSpec& spec, Shared<kHeadSize>& shared,
                          int head_count) const {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int head = lane_index() % 4 * 2 + own;
      const float mass = warp_reduce<4>(masses[own], Sum{});
      if (lane_index() < 4) {
        shared.peaks[warp_index()][head] = peaks[own];
        shared.masses[warp_index()][head] = mass;
      }
      if (head < head_count) {
        float* state = shared.state(spec, warp_index(), head, head_count);
#pragma unroll
        for (int index = 0; index < kHeadSize / 64; ++index) {
          const auto& sums = outputs[index];
          Octet{{sums[0][own], sums[0][own + 2], sums[1][own], sums[1][own + 2]},
                {sums[2][own], sums[2][own + 2], sums[3][own], sums[3][own + 2]}}
              .store(state + 8 * Value::vector(lane_index() / 4, index));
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

// Brings one set of the block's query heads to shared memory. With the first come the new key and
// value, which are also cached.
template <class Cached, int kHeadSize>
__device__ void prepare_heads(const AttentionProblem& problem, const Share& share, int new_row,
                              int set, Shared<kHeadSize>& shared) {
  constexpr int kLanes = kHeadSize / 8;
  const AttentionSpec& spec = problem.spec;
  const int dimension = threadIdx.x % kLanes * 8;
  const int vectors = share.heads + (set == 0 ? 2 : 0);
  for (int first = warp_index() * kWarpSize; first < vectors * kLanes; first += blockDim.x) {
    const int index = (first + lane_index()) / kLanes;
    const int plane = index - share.heads;  // 0: the key, 1: the value
    const int head = plane < 0 ? share.first_head + index
                               : spec.query_heads + plane * spec.kv_heads + share.kv_head;
    const int rotation = plane < 0 && spec.chunks ? 1 + set : DualChunk::kKeyRotation;
    const uint4 vector = RawHead<kHeadSize>(problem, share.part.row, index < vectors ? head : -1,
                                            dimension, rotation)
                             .finish(spec);
    if (index >= vectors) {
      continue;
    }
    if (plane < 0) {
      shared.query(set, index)[dimension / 8] = vector;
      continue;
    }
    const Cached cached = encode<Cached>(problem.codec, plane == 1, vector);
    shared.new_token[plane][dimension / 8] = decode(problem.codec, cached);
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
      const Octet products =
          Octet::unpack(shared.query(0, own)[vector]) * Octet::unpack(shared.new_token[0][vector]);
      const float logit = to_logit(spec, warp_reduce<1, kLanes>(products.total(), Sum{}));
      merged = {Octet::unpack(shared.new_token[1][vector]), logit, 1};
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
      output =
          output + Octet::load(shared.state(spec, warp, own, share.heads) + 8 * vector) * weight;
      mass += shared.masses[warp][own] * weight;
    }
    merged.add(output, peak, mass);
    merged.output = merged.output * spec.value_scale;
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
#pragma unroll 1
  for (int set = 0; set < query_sets(problem.spec); ++set) {
    prepare_heads<Cached>(problem, share, new_row, set, shared);
  }
  __syncthreads();
  const int head = min(lane_index() / 4, share.heads - 1);
  for (; tile < share.end_tile; tile += warps) {
    const int later_rows = share.tile_rows(problem, tile + 2 * warps);
    float scores[4] = {};
    attention.multiply_keys(problem.codec, shared.query(share.query_set(problem.spec, tile), head),
                            scores);
    attention.load_keys(problem, next_rows);
    attention.absorb(problem.spec, problem.codec, rows, scores);
    attention.load_values(problem, next_rows);
    rows = next_rows;
    next_rows = later_rows;
  }
  attention.publish(problem.spec, shared, share.heads);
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
    const int states = warps * std::min(problem.group_size(), kBlockHeads);
    const Grid grid{
        .blocks = dim3(head_blocks, decode_part_count(rows)),
        .threads = warps * kWarpSize,
        .shared_bytes = Shared<head_size>::bytes(problem.spec, states),
        .shares_multiprocessor = is_small,
    };
    launch(queue, decode_attention_kernel<head_size, decltype(cached)>, grid, problem, workspace,
           is_small);
  });
}

}  // namespace sapwood::cuda
