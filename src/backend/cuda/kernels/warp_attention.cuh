// How a warp attends for up to 8 queries that share a key head, straight from the cache, and how
// the warps of a block meet. decode_attention.cu describes the layout.
#pragma once

#include "backend/cuda/kernels/cache_operands.cuh"
#include "backend/cuda/kernels/launch.cuh"

namespace sapwood::cuda {

inline constexpr int kTileTokens = kDecodeTileTokens;
inline constexpr int kBlockHeads = 8;
inline constexpr int kMaxWarps = 8;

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

  __device__ Cached at(int index) const {
    if constexpr (kRun == 2) {
      const uint4 run = runs[index / 2];
      return index % 2 == 0 ? uint2{run.x, run.y} : uint2{run.z, run.w};
    } else {
      return runs[index];
    }
  }

  using Run = std::conditional_t<kRun == 2, uint4, Cached>;
  Run runs[kCount / kRun];
};

__device__ inline uint32_t transpose_8x8(uint32_t pair) {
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

  // `query` has been through Operands::query.
  __device__ void multiply_keys(const CacheCodec& codec, const uint4 (&query)[kHeadSize / 8],
                                float (&scores)[4]) const {
    with_operands<Cached>(codec, [&](auto operands) {
#pragma unroll
      for (int index = 0; index < kHeadSize / 32; ++index) {
        const uint4 part = query[Key::vector(lane_index() % 4, index)];
        const uint4 upper = operands.key(keys[0].at(index));
        const uint4 lower = operands.key(keys[1].at(index));
        operands.multiply(scores, {upper.x, lower.x, upper.y, lower.y}, {part.x, part.y});
        operands.multiply(scores, {upper.z, lower.z, upper.w, lower.w}, {part.z, part.w});
      }
    });
  }

  // `sees(own, offset)` says whether the lane's query 0 or 1 sees a position of the tile.
  template <class Sees>
  __device__ void absorb(const AttentionSpec& spec, const CacheCodec& codec, int rows,
                         float (&scores)[4], Sees sees) {
    const unsigned visible = __ballot_sync(kAllLanes, rows >= 0) >> lane_index() / 4;
    float decay[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const int offset = lane_index() / 4;
      const float upper =
          (visible & 0x001) != 0 && sees(head, offset) ? to_logit(spec, scores[head]) : -INFINITY;
      const float lower = (visible & 0x100) != 0 && sees(head, offset + 8)
                              ? to_logit(spec, scores[head + 2])
                              : -INFINITY;
      const float peak = fmaxf(peaks[head], warp_reduce<4>(fmaxf(upper, lower), Max{}));
      decay[head] = fast_exp2(peaks[head] - peak);
      scores[head] = fast_exp2(upper - peak);
      scores[head + 2] = fast_exp2(lower - peak);
      peaks[head] = peak;
      masses[head] = masses[head] * decay[head] + scores[head] + scores[head + 2];
    }
    if (__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) {
      rescale(decay);
    }
    with_operands<Cached>(codec, [&](auto operands) {
      multiply_values(operands, {transpose_8x8(operands.pack(scores[0], scores[1])),
                                 transpose_8x8(operands.pack(scores[2], scores[3]))});
    });
  }

  __device__ void rescale(const float (&decay)[2]) {
#pragma unroll
    for (int index = 0; index < kHeadSize / 4; ++index) {
      outputs[index / 16][index / 4 % 4][index % 4] *= decay[index % 2];
    }
  }

  template <class Format>
  __device__ void multiply_values(Format operands, uint2 weights) {
#pragma unroll
    for (int index = 0; index < kHeadSize / 64; ++index) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint2 early = operands.values(values[0].at(index), values[1].at(index), word);
        const uint2 late = operands.values(values[2].at(index), values[3].at(index), word);
        operands.multiply(outputs[index][word], {early.x, early.y, late.x, late.y}, weights);
      }
    }
  }

  // Takes every tile before `end` that is the warp's turn, from one that has been loaded. While it
  // works on a tile, the next is on its way and the rows of the one after are looked up.
  // `multiply(tile, scores)` calls `multiply_keys`, and `mask_of(tile)` is as `absorb` wants it.
  __device__ void sweep(const AttentionProblem& problem, int tile, int end, int rows, int next_rows,
                        const auto& rows_of, const auto& multiply, const auto& mask_of) {
    for (const int warps = blockDim.x / kWarpSize; tile < end; tile += warps) {
      const int later_rows = rows_of(tile + 2 * warps);
      float scores[4] = {};
      multiply(tile, scores);
      load_keys(problem, next_rows);
      absorb(problem.spec, problem.codec, rows, scores, mask_of(tile));
      load_values(problem, next_rows);
      rows = next_rows;
      next_rows = later_rows;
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

  // Eight dimensions of what all warps have published for one of `head_count` queries.
  template <int kHeadSize>
  __device__ void add_warps(const AttentionSpec& spec, Shared<kHeadSize>& shared, int head,
                            int head_count, int dimension) {
    const int warps = blockDim.x / kWarpSize;
    float highest = kNoScore;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      highest = fmaxf(highest, warp < warps ? shared.peaks[warp][head] : kNoScore);
    }
    Octet sum;
    float total = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      const float weight = fast_exp2(shared.peaks[warp][head] - highest);
      sum = sum + Octet::load(shared.state(spec, warp, head, head_count) + dimension) * weight;
      total += shared.masses[warp][head] * weight;
    }
    add(sum, highest, total);
  }

  __device__ Octet normalized() const { return output * (mass > 0 ? __fdividef(1, mass) : 0); }
  __device__ float log_mass() const { return peak + __log2f(mass); }

  // As eight dimensions of a query's result.
  __device__ void store(const AttentionProblem& problem, int token, int head, int dimension) const {
    store_output(problem, token, head, dimension, normalized().pack());
    if (dimension == 0) {
      store_log_total(problem.log_totals, token, head, log_mass());
    }
  }

  // As one of several parts of that, at a place of the workspace.
  __device__ void store_part(const AttentionSpec& spec, const DecodeWorkspace& workspace,
                             int64_t place, int dimension) const {
    normalized().store(workspace.outputs + place * spec.head_size + dimension);
    if (dimension == 0) {
      workspace.log_masses[place] = log_mass();
    }
  }

  // Of `count` parts that other blocks have stored, `stride` places apart.
  __device__ static Merged of_parts(const AttentionSpec& spec, const DecodeWorkspace& workspace,
                                    int64_t first_place, int stride, int count, int dimension) {
    Merged merged;
#pragma unroll 4
    for (int part = 0; part < count; ++part) {
      const int64_t place = first_place + part * stride;
      const float4* piece =
          &vector_at<float4>(workspace.outputs + place * spec.head_size + dimension);
      merged.add({__ldcg(piece), __ldcg(piece + 1)}, __ldcg(workspace.log_masses + place), 1);
    }
    return merged;
  }
};

// Asks L2 for a tile whose cache rows the lanes name, as `load_keys` takes them.
template <class Cached>
__device__ void hint_tile(const AttentionProblem& problem, int row) {
  const int run = min(kTileTokens, 1 << problem.page_shift);
  if (row >= 0 && lane_index() % run == 0) {
    void* plane = lane_index() < kTileTokens ? problem.keys : problem.values;
    prefetch_to_l2(cached_vectors<Cached>(problem, plane, row),
                   run * problem.spec.head_size / 8 * sizeof(Cached));
  }
}

}  // namespace sapwood::cuda
