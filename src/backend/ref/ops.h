// The reference ops. Each is its formula written out, with sums in double precision.
#pragma once

#include <memory>
#include <span>

#include "ops/backend.h"

namespace sapwood::ref {

double activate(Gate gate, double x);

// Does nothing if there is no norm.
void normalize(const Norm& norm, std::span<float> values);

// A matrix is kept in `dtype` unless it is quantized. `storage` has `matrix_bytes`.
int64_t matrix_bytes(const MatrixSpec& spec, DType dtype);
std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec, DType dtype, Buffer storage);

std::unique_ptr<EmbeddingOp> make_embedding(const EmbeddingSpec& spec);
std::unique_ptr<NormOp> make_norm();
std::unique_ptr<LinearOp> make_linear(const LinearSpec& spec);
std::unique_ptr<AttentionOp> make_attention(const AttentionSpec& spec,
                                            const BackendOptions& options);
std::unique_ptr<StepOps> make_step_ops();

}  // namespace sapwood::ref
