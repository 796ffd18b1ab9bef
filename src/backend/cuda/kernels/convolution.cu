// The convolution before a recurrent state, with its activation and the lengths of queries and
// keys. Bound by memory.
//
// Work: a thread takes 8 channels through a chunk, or through one token of a row of drafts. A block
// has either values, or queries and their keys, whose overlap it takes before it rounds them.
//
// Memory: the filter and all inputs of the chunk are in registers. Queries reach the threads of
// their keys through shared memory.
#include "backend/cuda/kernels/convolution.cuh"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;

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

constexpr int channel_blocks(const RecurrenceSpec& spec) {
  return key_blocks(spec) + ceil_div(spec.value_width(), 8 * kThreads);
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

// A thread's 8 channels of the convolution.
struct Convolver {
  __device__ explicit Convolver(const RecurrenceSpec& spec)
      : has_keys(blockIdx.y < key_blocks(spec)),
        part(has_keys ? threadIdx.x / kPairs : 2),
        column(8 * (has_keys ? blockIdx.y * kPairs + threadIdx.x % kPairs
                             : (blockIdx.y - key_blocks(spec)) * kThreads + threadIdx.x)),
        writes(column < (has_keys ? spec.key_width() : spec.value_width())),
        channel(writes ? part * spec.key_width() + column : 0),
        filter(spec, channel) {}

  // The whole block must call this, for one token after another.
  __device__ void operator()(const RecurrenceProblem& problem, int token,
                             const uint4* inputs) const {
    const RecurrenceSpec& spec = problem.spec;
    Channels values = filter(inputs);
    if (has_keys && spec.is_delta()) {
      set_length(spec, part == 0, values);
    }
    const float overlap = has_keys ? overlap_of_pair(spec, values, token) : 0;
    if (part == 1 && writes && column % spec.key_size == 0) {
      problem.own_overlaps[token * spec.key_heads + column / spec.key_size] = overlap;
    }
    if (writes) {
      vector_at<uint4>(element_at(problem.convolved, token, channel)) = values.pack();
    }
  }

  bool has_keys;
  int part;  // queries, keys or values
  int column;
  bool writes;
  int channel;
  Filter filter;
};

// A block takes its channels through one chunk of at most kTokens. The thread that reads a row's
// tail also replaces it.
template <int kTokens>
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ RecurrenceProblem problem) {
  const Chunk chunk = find_chunk(problem.batch, blockIdx.x);
  const Convolver convolver(problem.spec);
  const ConvolutionInputs row(problem, chunk.row, convolver.channel);
  take_turn();

  const int count = chunk.token_count();
  uint4 inputs[kTailTokens + kTokens];
#pragma unroll
  for (int index = -kTailTokens; index < kTokens; ++index) {
    inputs[kTailTokens + index] = index < count ? row[chunk.offset + index] : uint4{};
  }
  if (chunk.offset == 0 && convolver.writes && !problem.batch.shape.tentative) {
    uint4 last[kTailTokens];
#pragma unroll
    for (int index = 0; index < kTailTokens; ++index) {
      last[index] =
          kTokens == 1 ? inputs[index + 1] : row[chunk.row.token_count - kTailTokens + index];
    }
    row.replace_tail(last);
  }
#pragma unroll
  for (int index = 0; index < kTokens; ++index) {
    if (index < count) {
      convolver(problem, chunk.first_token() + index, inputs + index);
    }
  }
}

// A block takes one token. Any of them may read the tail, so `walk_kernel` replaces it.
__global__ void __launch_bounds__(kThreads)
    convolve_drafts_kernel(const __grid_constant__ RecurrenceProblem problem) {
  const BatchRow row = problem.batch.rows[blockIdx.z];
  const RowTree tree(problem.batch, blockIdx.z);
  const Convolver convolver(problem.spec);
  const ConvolutionInputs row_inputs(problem, row, convolver.channel);
  take_turn();
  if (const int offset = blockIdx.x; offset < tree.end()) {
    uint4 inputs[kTaps];
    row_inputs.read_up_to(tree, offset, inputs);
    convolver(problem, row.first_token + offset, inputs);
  }
}

}  // namespace

void convolve(const Queue& queue, const RecurrenceProblem& problem) {
  const BatchShape& shape = problem.batch.shape;
  const bool decodes = shape.single_rows == shape.rows;
  const dim3 blocks(chunk_count(shape), channel_blocks(problem.spec));
  launch(queue, decodes ? convolve_kernel<1> : convolve_kernel<kChunkTokens>,
         {.blocks = blocks, .threads = kThreads, .shares_multiprocessor = decodes}, problem);
}

void convolve_drafts(const Queue& queue, const RecurrenceProblem& problem) {
  const BatchShape& shape = problem.batch.shape;
  const dim3 blocks(shape.longest_row, channel_blocks(problem.spec), shape.rows);
  launch(queue, convolve_drafts_kernel, {blocks, kThreads}, problem);
}

}  // namespace sapwood::cuda
