// The recurrence one token at a time: a decoding row's step, or the few of a row of drafts. Bound
// by reading and writing the state.
//
// Work: a block takes 16 value columns of one head of a row, and eight lanes a column.
//
// Memory: the state is read into registers before the inputs are ready. Drafts are staged in shared
// memory, since each may lie on several paths.
#include "backend/cuda/kernels/convolution.cuh"
#include "backend/cuda/kernels/recurrence.cuh"
#include "ops/row_tree.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnLanes = 8;
constexpr int kBlockColumns = kThreads / kColumnLanes;
static_assert(16 % kBlockColumns == 0, "a block's columns belong to one head");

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
    const ConvolutionInputs inputs(problem, row, channel);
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

}  // namespace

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
  const dim3 blocks(spec.value_width() / kBlockColumns, shape.rows);
  with_head_shape(spec, [&](auto key_size, auto channelwise) {
    constexpr int kDraftBytes = sizeof(StagedDraft<key_size>);
    static_assert(TreeMask::kReach * kDraftBytes <= kPortableSharedBytes);
    launch(queue, walk_kernel<key_size, channelwise>,
           {blocks, kThreads, shape.longest_row * kDraftBytes}, problem);
  });
}

}  // namespace sapwood::cuda
