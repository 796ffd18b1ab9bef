// The ops whose weights stay quantized.
#pragma once

#include "backend/cuda/context.h"
#include "ops/open_experts.h"

namespace sapwood::cuda {

// Each gives null where its weights are plain, or in a format that has no tiles. The op of the same
// name then takes them in bfloat16.
std::shared_ptr<const Matrix> load_quantized_matrix(Context& context, const MatrixSpec& spec);
std::unique_ptr<EmbeddingOp> bind_quantized_embedding(Context& context, const EmbeddingSpec& spec);
std::unique_ptr<LinearOp> bind_quantized_linear(Context& context, const LinearSpec& spec);
std::unique_ptr<HeadProductOp> bind_quantized_head_product(Context& context,
                                                           const MatrixSpec& spec);
std::unique_ptr<ExpertsOp> bind_quantized_experts(Context& context, const ExpertsSpec& spec);

// These take plain weights too.
std::unique_ptr<OpenExpertsOp> bind_open_experts(Context& context, const ExpertsSpec& spec);

}  // namespace sapwood::cuda
