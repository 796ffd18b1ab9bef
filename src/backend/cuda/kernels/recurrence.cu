// The passes around a recurrent state that are bound by memory: the convolution before it, a
// decoding row's one step, and the gate after it.
#include "backend/cuda/kernels/recurrence.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = RecurrenceSpec::kTaps;
constexpr int kTailTokens = kTaps - 1;

struct Filter {
  __device__ Filter(const RecurrenceSpec& spec, int channel)
      : bias(Channels::load(spec.filter_bias + channel)) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      taps[tap] = Channels::load(spec.filter + tap * spec.channels() + channel);
    }
  }

  __device__ Channels operator()(const uint4* inputs) const {
    Channels sums = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Channels input = Channels::unpack(inputs[tap]);
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        sums.at[index] += taps[tap].at[index] * input.at[index];
      }
    }
#pragma unroll
    for (float& sum : sums.at) {
      sum *= logistic(sum);
    }
    return sums;
  }

  Channels bias;
  Channels taps[kTaps];
};

// A head lies in adjacent lanes. The whole warp must call this.
__device__ float dot_over_head(const RecurrenceSpec& spec, const Channels& left,
                               const Channels& right) {
  float sum = 0;
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    sum += left.at[index] * right.at[index];
  }
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (8 * bit < spec.key_size) {
      sum += __shfl_xor_sync(kAllLanes, sum, bit);
    }
  }
  return sum;
}

__device__ void set_length(const RecurrenceSpec& spec, bool is_query, Channels& values) {
  const float squares = dot_over_head(spec, values, values) + RecurrenceSpec::kLengthEpsilon;
  const float factor = rsqrtf(squares * (is_query ? spec.key_size : 1));
#pragma unroll
  for (float& value : values.at) {
    value *= factor;
  }
}

// The first blocks take queries in their first half and the matching keys in their second. The rest
// take values.
constexpr int kPairs = kThreads / 2;

constexpr int key_blocks(const RecurrenceSpec& spec) {
  return ceil_div(spec.key_width(), 8 * kPairs);
}

// The whole block must call this, for one token after another. Only the keys' threads get a result.
__device__ float overlap_of_pair(const RecurrenceSpec& spec, const Channels& values, int turn) {
  __shared__ float4 queries[2][2][kPairs];
  auto& [low, high] = queries[turn % 2];
  const int pair = threadIdx.x % kPairs;
  if (threadIdx.x < kPairs) {
    low[pair] = {values.at[0], values.at[1], values.at[2], values.at[3]};
    high[pair] = {values.at[4], values.at[5], values.at[6], values.at[7]};
  }
  __syncthreads();
  if (threadIdx.x < kPairs) {
    return 0;
  }
  const float4 first = low[pair];
  const float4 last = high[pair];
  return dot_over_head(spec, {{first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w}},
                       values);
}

// A thread takes 8 channels through one chunk of at most kTokens. The one that reads a row's tail
// also replaces it.
template <int kTokens>
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ RecurrenceProblem problem) {
  const RecurrenceSpec& spec = problem.spec;
  const bool has_keys = blockIdx.y < key_blocks(spec);
  const int part = has_keys ? threadIdx.x / kPairs : 2;  // queries, keys or values
  const int column = 8 * (has_keys ? blockIdx.y * kPairs + threadIdx.x % kPairs
                                   : (blockIdx.y - key_blocks(spec)) * kThreads + threadIdx.x);
  const bool writes = column < (has_keys ? spec.key_width() : spec.value_width());
  const int channel = writes ? part * spec.key_width() + column : 0;
  const Chunk chunk = find_chunk(problem.batch, blockIdx.x);
  const Filter filter(spec, channel);
  const bool fresh = is_fresh(problem.batch, chunk.row);
  Bf16* tail = page_of<Bf16>(problem, problem.tails, chunk.row.slot) + channel;
  const auto input = [&](int offset) {
    if (offset >= 0) {
      return vector_at<uint4>(element_at(problem.qkv, chunk.row.first_token + offset, channel));
    }
    return fresh ? uint4{} : vector_at<uint4>(tail + (kTailTokens + offset) * spec.channels());
  };
  take_turn();

  const int count = chunk.token_count();
  uint4 inputs[kTailTokens + kTokens];
#pragma unroll
  for (int index = -kTailTokens; index < kTokens; ++index) {
    inputs[kTailTokens + index] = index < count ? input(chunk.offset + index) : uint4{};
  }
  if (chunk.offset == 0 && writes && !problem.batch.shape.tentative) {
    uint4 last[kTailTokens];
#pragma unroll
    for (int index = 0; index < kTailTokens; ++index) {
      last[index] =
          kTokens == 1 ? inputs[index + 1] : input(chunk.row.token_count - kTailTokens + index);
    }
#pragma unroll
    for (int index = 0; index < kTailTokens; ++index) {
      vector_at<uint4>(tail + index * spec.channels()) = last[index];
    }
  }
  const bool leads_key = part == 1 && writes && column % spec.key_size == 0;
  float* overlaps =
      problem.own_overlaps + chunk.first_token() * spec.key_heads + column / spec.key_size;
#pragma unroll
  for (int index = 0; index < kTokens; ++index) {
    if (index < count) {
      Channels values = filter(inputs + index);
      if (has_keys && spec.is_delta()) {
        set_length(spec, part == 0, values);
      }
      if (const float overlap = has_keys ? overlap_of_pair(spec, values, index) : 0; leads_key) {
        overlaps[index * spec.key_heads] = overlap;
      }
      if (writes) {
        vector_at<uint4>(element_at(problem.convolved, chunk.first_token() + index, channel)) =
            values.pack();
      }
    }
  }
}

constexpr int kColumnLanes = 8;
constexpr int kBlockColumns = kThreads / kColumnLanes;

__device__ float dot(float4 left, float4 right) {
  return left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w;
}

__device__ float4 load_four(const Tensor& tensor, int row, int column) {
  return unpack_four(vector_at<uint2>(element_at(tensor, row, column)));
}

// Eight lanes hold one value column of a head. The state is read before the inputs are ready, and
// is streamed, since a step passes before it is wanted again.
template <int kKeySize, bool kChannelwise>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ RecurrenceProblem problem) {
  constexpr int kStride = 4 * kColumnLanes;
  constexpr int kVectors = kKeySize / kStride;
  const RecurrenceSpec& spec = problem.spec;
  const BatchRow row = problem.batch.rows[blockIdx.y];
  const int token = row.first_token;
  const int column = blockIdx.x * kBlockColumns + threadIdx.x / kColumnLanes;
  const int head = column / spec.value_size;
  const int channel = threadIdx.x % kColumnLanes * 4;
  auto* cells = &vector_at<float4>(page_of<float>(problem, problem.states, row.slot) +
                                   column * kKeySize + channel);
  const bool fresh = is_fresh(problem.batch, row);
  float4 state[kVectors];
#pragma unroll
  for (int index = 0; index < kVectors; ++index) {
    state[index] = fresh ? float4{} : __ldcs(cells + index * kColumnLanes);
  }
  const float rate = spec.rates[head];
  const float skip = spec.skips[head];
  const auto decay = [&](float step) { return __expf(log_decay(spec, rate, step)); };
  take_turn();

  float4 queries[kVectors];
  float4 keys[kVectors];
  const float value =
      __bfloat162float(*element_at(problem.convolved, token, 2 * spec.key_width() + column));
#pragma unroll
  for (int index = 0; index < kVectors; ++index) {
    const int offset = channel + index * kStride;
    queries[index] = load_four(problem.convolved, token, spec.query_column(head) + offset);
    keys[index] = load_four(problem.convolved, token, spec.key_column(head) + offset);
  }
  const float factor = strength(problem, token, head);
  const float overlap = own_overlap(problem, token, head);
  const float head_decay = kChannelwise ? 1 : decay(head_step(problem, token, head));
  float recalled = 0;
#pragma unroll
  for (int index = 0; index < kVectors; ++index) {
    if constexpr (kChannelwise) {
      const int first = head * kKeySize + channel + index * kStride;
      const float4 steps =
          load_four(problem.steps, token, first) + vector_at<float4>(spec.step_bias + first);
      state[index] =
          state[index] * float4{decay(steps.x), decay(steps.y), decay(steps.z), decay(steps.w)};
    } else {
      state[index] = state[index] * head_decay;
    }
    recalled += dot(state[index], keys[index]);
  }
  recalled = warp_reduce<1, kColumnLanes>(recalled, Sum{});
  const float update = factor * (spec.is_delta() ? value - recalled : value);

  float output = 0;
#pragma unroll
  for (int index = 0; index < kVectors; ++index) {
    output += dot(state[index], queries[index]);
    __stcs(cells + index * kColumnLanes, state[index] + keys[index] * update);
  }
  output = warp_reduce<1, kColumnLanes>(output, Sum{});
  if (channel == 0) {
    *element_at(problem.output, token, column) =
        __float2bfloat16(output + overlap * update + skip * value);
  }
}

// A warp for each group of each token. The second pass finds it in L1.
__global__ void __launch_bounds__(kThreads)
    gate_output_kernel(OutputGateSpec spec, Tensor values, Tensor gates) {
  take_turn();
  const int token = blockIdx.x;
  const int first = (blockIdx.y * (kThreads / kWarpSize) + warp_index()) * spec.group_size;
  const int end = min(first + spec.group_size, values.columns);
  const auto gated = [&](int column) {
    const float4 gate = load_four(gates, token, column);
    const float4 open = {logistic(gate.x), logistic(gate.y), logistic(gate.z), logistic(gate.w)};
    return load_four(values, token, column) *
           (spec.kind == OutputGateSpec::Kind::kSigmoid ? open : open * gate);
  };
  float squares = 0;
  for (int column = first + 4 * lane_index(); spec.norm && column < end; column += 4 * kWarpSize) {
    const float4 after = gated(column);
    const float4 before = load_four(values, token, column);
    squares += sum_of_squares(spec.kind == OutputGateSpec::Kind::kSiluFirst ? after : before);
  }
  const float factor = rsqrtf(warp_reduce(squares, Sum{}) / spec.group_size + spec.norm.epsilon);
  for (int column = first + 4 * lane_index(); column < end; column += 4 * kWarpSize) {
    float4 result = gated(column);
    if (spec.norm) {
      result = result * factor * vector_at<float4>(spec.norm.scale + column);
    }
    vector_at<uint2>(element_at(values, token, column)) = pack_four(result);
  }
}

}  // namespace

void convolve(const Queue& queue, const RecurrenceProblem& problem) {
  const BatchShape& shape = problem.batch.shape;
  const bool decodes = shape.single_rows == shape.rows;
  const dim3 blocks(chunk_count(shape),
                    key_blocks(problem.spec) + ceil_div(problem.spec.value_width(), 8 * kThreads));
  launch(queue, decodes ? convolve_kernel<1> : convolve_kernel<kChunkTokens>,
         {.blocks = blocks, .threads = kThreads, .shares_multiprocessor = decodes}, problem);
}

void scan_single_rows(const Queue& queue, const RecurrenceProblem& problem) {
  const int rows = problem.batch.shape.single_rows;
  const Grid grid{.blocks = dim3(problem.spec.value_width() / kBlockColumns, rows),
                  .threads = kThreads,
                  .shares_multiprocessor = rows <= 4};
  with_head_shape(problem.spec, [&](auto key_size, auto channelwise) {
    launch(queue, step_kernel<key_size, channelwise>, grid, problem);
  });
}

void gate_output(const Queue& queue, const OutputGateSpec& spec, Tensor values, Tensor gates) {
  const int groups = values.columns / spec.group_size;
  const Grid grid{.blocks = dim3(values.rows, ceil_div(groups, kThreads / kWarpSize)),
                  .threads = kThreads,
                  .shares_multiprocessor = values.rows <= 256};
  launch(queue, gate_output_kernel, grid, spec, values, gates);
}

}  // namespace sapwood::cuda
