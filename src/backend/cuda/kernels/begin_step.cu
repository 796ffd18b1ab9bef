// Turns the uploaded plan into what the layers read. It is little work and bound by latency, so one
// block does all of it.
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/primitives.cuh"
#include "backend/cuda/kernels/step.h"

namespace sapwood::cuda {
namespace {

constexpr int kThreads = 1024;
// Merging parts costs about as much as reading this many more positions in one.
constexpr int kLeastPartTokens = 384;

__device__ void place_rows(const Batch& batch) {
  for (int index = threadIdx.x; index < batch.shape.rows; index += kThreads) {
    const BatchRow row = batch.rows[index];
    const bool continues = row.start == BatchRow::kContinues;
    const int start = continues ? batch.state.lengths[row.slot] : row.start;
    batch.tokens[row.first_token] =
        continues ? batch.state.last_tokens[row.slot] : batch.fed_tokens[row.first_token];
    batch.positions[row.first_token] = start;
    batch.token_slots[row.first_token] = row.slot;
    batch.row_lengths[index] = start + row.token_count;
    batch.state.lengths[row.slot] = start + row.token_count;
  }
  const int team = batch.shape.tentative ? 4 : kThreads;  // of the threads that share a row
  for (int index = batch.shape.single_rows + threadIdx.x / team; index < batch.shape.rows;
       index += kThreads / team) {
    const BatchRow row = batch.rows[index];
    for (int offset = 1 + threadIdx.x % team; offset < row.token_count; offset += team) {
      batch.tokens[row.first_token + offset] = batch.fed_tokens[row.first_token + offset];
      batch.positions[row.first_token + offset] = row.start + offset;
      batch.token_slots[row.first_token + offset] = row.slot;
    }
  }
}

// Parts may land in any order, since a row's result does not depend on where its parts are listed.
__device__ void plan_decoding(const Batch& batch, int rows, DecodePart* parts) {
  __shared__ int listed;
  if (threadIdx.x == 0) {
    listed = 0;
  }
  __syncthreads();
  int total_tokens = 0;
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    total_tokens += batch.positions[row] + 1;
  }
  total_tokens = block_reduce(total_tokens, Sum{});
  const int capacity = decode_part_count(rows);
  const int part_tokens = max(kLeastPartTokens, ceil_div(total_tokens, capacity - rows));
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    const int length = batch.positions[row] + 1;
    const auto count = static_cast<int16_t>(ceil_div(length, part_tokens));
    const int first = atomicAdd(&listed, count);
    for (int16_t index = 0; index < count; ++index) {
      parts[first + index] = {row, batch.token_slots[row], length, index, count};
    }
  }
  __syncthreads();
  for (int index = listed + threadIdx.x; index < capacity; index += kThreads) {
    parts[index] = {};
  }
}

// Never releases early, and fences at its end, because attention reads the plan before it waits.
__global__ void __launch_bounds__(kThreads)
    begin_step_kernel(const __grid_constant__ Batch batch, int split_tokens, DecodePart* parts) {
  await_inputs();
  const int binding_count = *batch.binding_count;
  place_rows(batch);
  for (int index = threadIdx.x; index < binding_count; index += kThreads) {
    const PageBinding binding = batch.bindings[index];
    batch.state.page_table(binding.group, binding.slot.value)[binding.index] = binding.page.value;
  }
  for (int index = threadIdx.x; index < batch.shape.sampled_rows; index += kThreads) {
    const BatchRow row = batch.rows[batch.sampled[index].row];
    batch.sampled_tokens[index] = row.first_token + row.token_count - 1;
  }
  if (split_tokens > 0) {
    plan_decoding(batch, split_tokens, parts);
  }
  __threadfence();
}

// It never releases early either.
__global__ void __launch_bounds__(kThreads)
    resume_step_kernel(const __grid_constant__ Batch batch, int split_tokens, DecodePart* parts) {
  await_inputs();
  plan_decoding(batch, split_tokens, parts);
  __threadfence();
}

__global__ void rotary_angles_kernel(const int32_t* positions, const float* frequencies,
                                     float magnitude, DualChunk chunks, Tensor angles) {
  take_turn();
  const int pairs = angles.columns / chunks.rotations() / 2;
  const int position = chunks.rotated_position(blockIdx.y, positions[blockIdx.x]);
  magnitude *= chunks.magnitude(blockIdx.y, positions[blockIdx.x]);
  float* row = row_of<float>(angles, blockIdx.x) + 2 * pairs * blockIdx.y;
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    float sine;
    float cosine;
    sincosf(position * frequencies[pair], &sine, &cosine);
    row[pair] = cosine * magnitude;
    row[pairs + pair] = sine * magnitude;
  }
}

}  // namespace

void begin_step(const Queue& queue, const Batch& batch, int split_tokens, DecodePart* parts) {
  launch(queue, begin_step_kernel, {dim3(1), kThreads}, batch, split_tokens, parts);
}

void resume_step(const Queue& queue, const Batch& batch, int split_tokens, DecodePart* parts) {
  if (split_tokens > 0) {
    launch(queue, resume_step_kernel, {dim3(1), kThreads}, batch, split_tokens, parts);
  }
}

void rotary_angles(const Queue& queue, const Batch& batch, const float* frequencies,
                   float magnitude, const DualChunk& chunks, Tensor angles) {
  launch(queue, rotary_angles_kernel, {dim3(batch.shape.tokens, chunks.rotations()), 2 * kWarpSize},
         batch.positions, frequencies, magnitude, chunks, angles);
}

}  // namespace sapwood::cuda
