// What the CUDA ops share, and the functions that bind them.
//
// Binding also runs on a device that only plans, so it reaches the GPU only through the context.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/cuda/blas.h"
#include "backend/cuda/device.h"
#include "backend/cuda/kernels/shared_prefixes.h"
#include "backend/cuda/weight_loader.h"
#include "format/kernel_table.h"
#include "ops/backend.h"

namespace sapwood::cuda {

struct Context {
  explicit Context(const BackendOptions& given);

  const Queue& queue() const { return device.queue(); }
  // Both give a copy on the GPU, which lasts as long as the context.
  const void* load_bytes(std::span<const std::byte> bytes);
  const float* load_floats(std::span<const float> values) {
    return static_cast<const float*>(load_bytes(std::as_bytes(values)));
  }
  void finish_loading();

  BackendOptions options;
  Device device;
  Blas blas;
  WeightLoader loader;
  std::vector<Buffer> constants;
  std::vector<MemoryUse> workspaces;                               // once loading has finished
  std::map<std::string, std::optional<KernelTable>> tuned_tables;  // by key, as looked for so far

  // By purpose. Ops run one at a time, so all that ask for the same name share the memory.
  std::map<std::string, Scratch> scratch;
  Scratch& decode_parts = scratch["decode parts"];  // planned by StepOps::begin
  std::optional<PrefixLayout> planned_prefixes;     // by a layer, since then
};

struct DeviceMatrix : Matrix {
  Buffer memory;
  Tensor weights;  // as Product::weights
  Gate gate = Gate::kNone;
};

std::shared_ptr<const Matrix> load_matrix(Context& context, const MatrixSpec& spec);
std::unique_ptr<EmbeddingOp> bind_embedding(Context& context, const EmbeddingSpec& spec);
std::unique_ptr<NormOp> bind_norm(Context& context, int width);
std::unique_ptr<LinearOp> bind_linear(Context& context, const LinearSpec& spec);
std::unique_ptr<RotaryOp> bind_rotary(Context& context, const RotarySpec& spec);
std::unique_ptr<AttentionOp> bind_attention(Context& context, const AttentionSpec& spec);
std::unique_ptr<StepOps> bind_step_ops(Context& context, const StepOpsSpec& spec);

}  // namespace sapwood::cuda
