// A kernel runs one format, but a checkpoint may give each projection its own. This makes what
// reaches a back end uniform: by running a matrix as several, or failing that by dequantizing.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ops/backend.h"

namespace sapwood {

// Of inputs. The parts of one matrix must have the same, but each expert may have its own.
enum class Orders : uint8_t { kMustAgree, kMayDiffer };

// Whether both are plain, or can be given one description by `unify`.
bool formats_agree(const WeightSource& first, const WeightSource& second,
                   Orders orders = Orders::kMustAgree);

// Gives the weights one description. If their formats do not agree, it warns and dequantizes them.
void unify(std::span<WeightSource* const> weights, Orders orders = Orders::kMustAgree);
MatrixSpec unified(MatrixSpec spec);

// As the back end's own functions, but for parts in any formats.
std::shared_ptr<const Matrix> load_mixed_matrix(Backend& backend, const MatrixSpec& spec);
std::unique_ptr<LinearOp> bind_mixed_linear(Backend& backend, const LinearSpec& spec);

}  // namespace sapwood
