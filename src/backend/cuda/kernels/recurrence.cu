// The passes around a recurrent state that are bound by memory: the convolution before it, a
// decoding row's one step or the few of a row of drafts, and the gate after it.
#include "backend/cuda/kernels/recurrence.cuh"
#include "ops/row_tree.h"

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

// A row's inputs to the convolution, for 8 channels. The tail has those before its first token.
struct RowInputs {
  __device__ RowInputs(const RecurrenceProblem& problem, const BatchRow& row, int channel)
      : first(element_at(problem.qkv, row.first_token, channel)),
        stride(problem.qkv.stride),
        tail(page_of<Bf16>(problem, problem.tails, row.slot) + channel),
        channels(problem.spec.channels()),
        fresh(is_fresh(problem.batch, row)) {}

  __device__ uint4 operator[](int offset) const {
    if (offset >= 0) {
      return vector_at<uint4>(first + offset * stride);
    }
    return fresh ? uint4{} : vector_at<uint4>(tail + (kTailTokens + offset) * channels);
  }

  // The last inputs on the way to a token.
  template <int kCount>
  __device__ void read_up_to(const RowTree& tree, int offset, uint4 (&inputs)[kCount]) const {
#pragma unroll
    for (int index = kCount - 1; index >= 0; --index, offset = tree.parent(offset)) {
      inputs[index] = (*this)[offset];
    }
  }

  __device__ void replace_tail(const uint4 (&last)[kTailTokens]) const {
#pragma unroll
    for (int index = 0; index < kTailTokens; ++index) {
      vector_at<uint4>(tail + index * channels) = last[index];
    }
  }

  const Bf16* first;
  int64_t stride;
  Bf16* tail;
  int channels;
  bool fresh;
};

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
  const RowInputs row(problem, chunk.row, convolver.channel);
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
  const RowInputs row_inputs(problem, row, convolver.channel);
  take_turn();
  if (const int offset = blockIdx.x; offset < tree.end()) {
    uint4 inputs[kTaps];
    row_inputs.read_up_to(tree, offset, inputs);
    convolver(problem, row.first_token + offset, inputs);
  }
}

constexpr int kColumnLanes = 8;
constexpr int kBlockColumns = kThreads / kColumnLanes;

__device__ float dot(float4 left, float4 right) {
  return left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w;
}

// What a value column needs of a token, beyond its query and key.
struct ColumnInputs {
  __device__ static ColumnInputs of(const RecurrenceProblem& problem, int token, int column) {
    const RecurrenceSpec& spec = problem.spec;
    const int head = column / spec.value_size;
    const float step = spec.is_channelwise() ? 0 : head_step(problem, token, head);
    return {
        .value =
            __bfloat162float(*element_at(problem.convolved, token, 2 * spec.key_width() + column)),
        .factor = strength(problem, token, head),
        .overlap = own_overlap(problem, token, head),
        .decay = __expf(log_decay(spec, spec.rates[head], step)),
    };
  }

  float value;
  float factor;  // of the update
  float overlap;
  float decay;  // unless it differs by channel
};

// Eight lanes hold one value column of a head's state. It is streamed, since a step passes before
// it is wanted again.
template <int kKeySize, bool kChannelwise>
struct StateColumn {
  static constexpr int kStride = 4 * kColumnLanes;
  static constexpr int kVectors = kKeySize / kStride;

  __device__ StateColumn(const RecurrenceProblem& problem, const BatchRow& row)
      : column(blockIdx.x * kBlockColumns + threadIdx.x / kColumnLanes),
        head(column / problem.spec.value_size),
        channel(threadIdx.x % kColumnLanes * 4),
        rate(problem.spec.rates[head]),
        skip(problem.spec.skips[head]),
        cells(&vector_at<float4>(page_of<float>(problem, problem.states, row.slot) +
                                 column * kKeySize + channel)) {
    const bool fresh = is_fresh(problem.batch, row);
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      state[index] = fresh ? float4{} : __ldcs(cells + index * kColumnLanes);
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      __stcs(cells + index * kColumnLanes, state[index]);
    }
  }

  __device__ float4 channel_decays(const RecurrenceProblem& problem, int token, int index) const {
    const int first = head * kKeySize + channel + index * kStride;
    const float4 steps =
        load_four(problem.steps, token, first) + vector_at<float4>(problem.spec.step_bias + first);
    const auto decay = [&](float step) { return __expf(log_decay(problem.spec, rate, step)); };
    return {decay(steps.x), decay(steps.y), decay(steps.z), decay(steps.w)};
  }

  // Takes a token in, and writes its output.
  __device__ void advance(const RecurrenceProblem& problem, int token, const Bf16* query,
                          const Bf16* key, const ColumnInputs& inputs) {
    float4 keys[kVectors];
    float recalled = 0;
    float output = 0;
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      const int offset = channel + index * kStride;
      keys[index] = unpack_four(vector_at<uint2>(key + offset));
      if constexpr (kChannelwise) {
        state[index] = state[index] * channel_decays(problem, token, index);
      } else {
        state[index] = state[index] * inputs.decay;
      }
      recalled += dot(state[index], keys[index]);
      output += dot(state[index], unpack_four(vector_at<uint2>(query + offset)));
    }
    recalled = warp_reduce<1, kColumnLanes>(recalled, Sum{});
    output = warp_reduce<1, kColumnLanes>(output, Sum{});
    const float update = inputs.factor * (inputs.value - (problem.spec.is_delta() ? recalled : 0));
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      state[index] = state[index] + keys[index] * update;
    }
    if (channel == 0) {
      *element_at(problem.output, token, column) =
          __float2bfloat16(output + inputs.overlap * update + skip * inputs.value);
    }
  }

  int column;
  int head;
  int channel;
  float rate;
  float skip;
  float4* cells;
  float4 state[kVectors];
};

// The state is read before the inputs are ready.
template <int kKeySize, bool kChannelwise>
__global__ void __launch_bounds__(kThreads)
    step_kernel(const __grid_constant__ RecurrenceProblem problem) {
  const RecurrenceSpec& spec = problem.spec;
  const BatchRow row = problem.batch.rows[blockIdx.y];
  StateColumn<kKeySize, kChannelwise> own(problem, row);
  take_turn();
  const int token = row.first_token;
  own.advance(problem, token, element_at(problem.convolved, token, spec.query_column(own.head)),
              element_at(problem.convolved, token, spec.key_column(own.head)),
              ColumnInputs::of(problem, token, own.column));
  own.store();
}

// What a block's columns need of one draft, in shared memory. They belong to one head.
template <int kKeySize>
struct alignas(16) StagedDraft {
  Bf16 query[kKeySize];
  Bf16 key[kKeySize];
  ColumnInputs columns[kBlockColumns];
};

template <int kKeySize>
__device__ void stage_drafts(const RecurrenceProblem& problem, int first_token, int count, int head,
                             StagedDraft<kKeySize>* drafts) {
  constexpr int kPieces = kKeySize / 8;
  for (int index = threadIdx.x; index < count * kPieces; index += kThreads) {
    const int channel = index % kPieces * 8;
    const Bf16* source = element_at(problem.convolved, first_token + index / kPieces, channel);
    StagedDraft<kKeySize>& draft = drafts[index / kPieces];
    copy_async(draft.query + channel, source + problem.spec.query_column(head), true);
    copy_async(draft.key + channel, source + problem.spec.key_column(head), true);
  }
  commit_copies();
  for (int index = threadIdx.x; index < count * kBlockColumns; index += kThreads) {
    const int column = index % kBlockColumns;
    drafts[index / kBlockColumns].columns[column] = ColumnInputs::of(
        problem, first_token + index / kBlockColumns, blockIdx.x * kBlockColumns + column);
  }
  await_copies<0>();
  __syncthreads();
}

// The blocks of a row share its channels out.
__device__ void advance_tail(const RecurrenceProblem& problem, const BatchRow& row,
                             const RowTree& tree) {
  for (int channel = 8 * (blockIdx.x * kThreads + threadIdx.x); channel < problem.spec.channels();
       channel += 8 * gridDim.x * kThreads) {
    const RowInputs inputs(problem, row, channel);
    uint4 last[kTailTokens];
    inputs.read_up_to(tree, tree.end() - 1, last);
    inputs.replace_tail(last);
  }
}

// As `step_kernel`, along each path of a row of drafts. The state is read once, and stays in
// registers for the next path to start from.
template <int kKeySize, bool kChannelwise>
__global__ void __launch_bounds__(kThreads)
    walk_kernel(const __grid_constant__ RecurrenceProblem problem) {
  extern __shared__ uint4 memory[];
  auto* drafts = reinterpret_cast<StagedDraft<kKeySize>*>(memory);
  const BatchRow row = problem.batch.rows[blockIdx.y];
  const RowTree tree(problem.batch, blockIdx.y);
  const StateColumn<kKeySize, kChannelwise> stored(problem, row);
  take_turn();
  stage_drafts(problem, row.first_token, tree.end(), stored.head, drafts);
  tree.for_each_path([&](const RowPath& path) {
    StateColumn<kKeySize, kChannelwise> own = stored;
    for (int offset = 0; offset < path.end; ++offset) {
      if (const StagedDraft<kKeySize>& draft = drafts[offset]; path.has(offset)) {
        own.advance(problem, row.first_token + offset, draft.query, draft.key,
                    draft.columns[threadIdx.x / kColumnLanes]);
      }
    }
    if (!problem.batch.shape.tentative) {
      own.store();
    }
  });
  if (!problem.batch.shape.tentative) {
    advance_tail(problem, row, tree);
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
  const dim3 blocks(chunk_count(shape), channel_blocks(problem.spec));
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

void walk_drafts(const Queue& queue, const RecurrenceProblem& problem) {
  const RecurrenceSpec& spec = problem.spec;
  const BatchShape& shape = problem.batch.shape;
  launch(queue, convolve_drafts_kernel,
         {dim3(shape.longest_row, channel_blocks(spec), shape.rows), kThreads}, problem);
  const dim3 blocks(spec.value_width() / kBlockColumns, shape.rows);
  with_head_shape(spec, [&](auto key_size, auto channelwise) {
    constexpr int kDraftBytes = sizeof(StagedDraft<key_size>);
    static_assert(TreeMask::kReach * kDraftBytes <= 99 * 1024);
    launch(queue, walk_kernel<key_size, channelwise>,
           {blocks, kThreads, shape.longest_row * kDraftBytes}, problem);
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
