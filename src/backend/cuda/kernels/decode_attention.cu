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
#include "backend/cuda/kernels/warp_attention.cuh"

namespace sapwood::cuda {
namespace {

// A block's share of the problem.
struct Share {
  DecodePart part;
  int kv_head;
  int first_head;
  int heads;
  int begin;  // of the old places that the row sees
  int end;
  int first_tile;
  int end_tile;
  int own_chunk_tile;  // the first of the new token's dual chunk, or 0

  __device__ Share(const AttentionProblem& problem, DecodePart given, int shared_tokens)
      : part(given) {
    const int blocks_per_group = ceil_div(problem.group_size(), kBlockHeads);
    const int skipped_heads = blockIdx.x % blocks_per_group * kBlockHeads;
    kv_head = blockIdx.x / blocks_per_group;
    first_head = kv_head * problem.group_size() + skipped_heads;
    heads = min(kBlockHeads, problem.group_size() - skipped_heads);
    begin = max(shared_tokens, first_place(problem, part.length - 1));
    end = problem.places.before(part.length - 1);
    const int base = begin / kTileTokens;
    const int tiles = ceil_div(end, kTileTokens) - base;
    first_tile = base + tiles * part.index / part.count;
    end_tile = base + tiles * (part.index + 1) / part.count;
    const DualChunk& chunks = problem.spec.chunks;
    own_chunk_tile = chunks ? (chunks.span_end(part.length - 1) - chunks.period) / kTileTokens : 0;
  }

  // Which rotation of the queries a tile's keys meet, counted from the first that queries have.
  __device__ int query_set(const AttentionSpec& spec, int tile) const {
    return (tile < own_chunk_tile) + (tile < own_chunk_tile - spec.chunks.period / kTileTokens);
  }

  __device__ bool is_last() const { return part.index == part.count - 1; }
  __device__ bool has_new_token(const AttentionProblem& problem) const {
    return is_last() && problem.places.holds(part.length - 1);
  }

  // Lane i learns the cache row of the tile's place i % 16, or -1 if that is not to be read.
  __device__ int tile_rows(const AttentionProblem& problem, int tile) const {
    const int place = tile * kTileTokens + lane_index() % kTileTokens;
    const bool visible = tile < end_tile && place >= begin && place < end;
    return visible ? cache_row(problem, part.slot, kv_head, place) : -1;
  }
};

__device__ RowPrefix prefix_of(const SharedPrefixes& prefixes, int row) {
  return prefixes.plan != nullptr && row < kMostSharingRows ? prefixes.plan->rows[row]
                                                            : RowPrefix{};
}

__device__ void add_prefix(const AttentionSpec& spec, const SharedPrefixes& prefixes, int row,
                           int head, int dimension, Merged& merged) {
  const RowPrefix prefix = prefix_of(prefixes, row);
#pragma unroll 4
  for (int piece = 0; piece < prefix.pieces; ++piece) {
    const int partial = prefix.first_partial + piece * prefix.partial_stride;
    const Bf16* outputs = row_of<Bf16>(prefixes.partials, partial) + head * spec.head_size;
    merged.add(Octet::unpack(__ldcg(&vector_at<uint4>(outputs + dimension))),
               __ldcg(row_of<float>(prefixes.log_totals, partial) + head) * kLog2E, 1);
  }
}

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
      shared.query(set, index)[dimension / 8] = Operands<Cached>::query(vector);
      continue;
    }
    const Cached cached = encode<Cached>(problem.codec, plane == 1, vector);
    shared.new_token[plane][dimension / 8] = decode(problem.codec, cached);
    if (share.has_new_token(problem) && dimension < spec.head_size) {
      void* target = plane == 0 ? problem.keys : problem.values;
      cached_vectors<Cached>(problem, target, new_row)[dimension / 8] = cached;
    }
  }
}

// Merges the warps, the new token, the sink and a shared prefix, into the output or else into this
// part's workspace.
template <class Cached, int kHeadSize>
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
    if (share.has_new_token(problem)) {
      const Octet products = Operands<Cached>::unpack(shared.query(0, own)[vector]) *
                             Octet::unpack(shared.new_token[0][vector]);
      const float logit = to_logit(spec, warp_reduce<1, kLanes>(products.total(), Sum{}));
      merged = {Octet::unpack(shared.new_token[1][vector]), logit, 1};
    }
    if (spec.sinks != nullptr && share.is_last()) {
      merged.add({}, spec.sinks[head] * kLog2E, 1);
    }
    if (share.is_last() && 8 * vector < spec.head_size) {
      add_prefix(spec, workspace.prefixes, share.part.row, head, 8 * vector, merged);
    }
    merged.add_warps(spec, shared, own, share.heads, 8 * vector);
    merged.output = merged.output * spec.value_scale;
    if (index >= share.heads || 8 * vector >= spec.head_size) {
      continue;
    }
    if (share.part.count == 1) {
      merged.store(problem, share.part.row, head, 8 * vector);
      continue;
    }
    merged.store_part(spec, workspace, blockIdx.y * spec.query_heads + head, 8 * vector);
  }
}

__device__ void merge_parts(const AttentionProblem& problem, const Share& share,
                            const DecodeWorkspace& workspace) {
  const AttentionSpec& spec = problem.spec;
  const int vectors = spec.head_size / 8;
  for (int index = threadIdx.x; index < share.heads * vectors; index += blockDim.x) {
    const int head = share.first_head + index / vectors;
    const int dimension = index % vectors * 8;
    const int64_t first = (blockIdx.y - share.part.index) * spec.query_heads + head;
    Merged::of_parts(spec, workspace, first, spec.query_heads, share.part.count, dimension)
        .store(problem, share.part.row, head, dimension);
  }
}

// At small batches memory is idle while a block waits, so it asks for its later tiles too.
template <class Cached>
__device__ void hint_tiles(const AttentionProblem& problem, const Share& share, int first_tile) {
  const int warps = blockDim.x / kWarpSize;
#pragma unroll 4
  for (int tile = first_tile; tile < min(share.end_tile, first_tile + 4 * warps); tile += warps) {
    hint_tile<Cached>(problem, share.tile_rows(problem, tile));
  }
}

// A warp has one tile in flight, so narrower tiles need more warps on a multiprocessor. With 144
// registers, a full block fits beside one of a product.
template <int kHeadSize, class Cached>
constexpr int kRegisters = kHeadSize > 128                       ? 255
                           : kHeadSize > 64 && !kIsCoded<Cached> ? 144
                                                                 : 128;

template <int kHeadSize, class Cached>
__global__ void __maxnreg__((kRegisters<kHeadSize, Cached>))
    decode_attention_kernel(const __grid_constant__ AttentionProblem problem,
                            DecodeWorkspace workspace, bool hints) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  const DecodePart part = workspace.parts[blockIdx.y];
  if (part.count == 0) {
    return;
  }
  const Share share(problem, part, prefix_of(workspace.prefixes, part.row).tokens);
  const int warps = blockDim.x / kWarpSize;
  const int tile = share.first_tile + warp_index();
  const int rows = share.tile_rows(problem, tile);
  const int next_rows = share.tile_rows(problem, tile + warps);
  const int new_row =
      cache_row(problem, part.slot, share.kv_head, (part.length - 1) >> problem.places.shift);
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
  attention.sweep(
      problem, tile, share.end_tile, rows, next_rows,
      [&](int later) { return share.tile_rows(problem, later); },
      [&](int own, float(&scores)[4]) {
        const int set = share.query_set(problem.spec, own);
        attention.multiply_keys(problem.codec, shared.query(set, head), scores);
      },
      [](int) { return [](int, int) { return true; }; });
  attention.publish(problem.spec, shared, share.heads);
  __syncthreads();
  merge_warps<Cached>(problem, share, workspace, shared);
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
  // The more blocks there are, the less each is worth dividing among warps. Only the fewest share
  // their multiprocessors, since that takes the L1 in which loads wait.
  const bool is_small = 4 * rows * head_blocks < queue.multiprocessors;
  const int warps = is_small ? kMaxWarps : rows * head_blocks < 16 * queue.multiprocessors ? 4 : 2;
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
