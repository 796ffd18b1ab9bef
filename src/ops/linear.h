// Products with a weight matrix, and lookups in one.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/id.h"
#include "format/tensor.h"
#include "format/weight.h"
#include "ops/norm.h"
#include "ops/op.h"

namespace sapwood {

// With a gate, the matrix has two parts of equal size, and the output is gate(first) * second.
enum class Gate : uint8_t { kNone, kSilu, kGeluTanh };

struct MatrixSpec {
  std::vector<WeightSource> parts;  // each [outputs, inputs], stacked in this order
  Gate gate = Gate::kNone;

  int inputs() const { return static_cast<int>(parts.front().columns()); }
  int rows() const {
    int64_t total = 0;
    for (const WeightSource& part : parts) {
      total += part.rows();
    }
    return static_cast<int>(total);
  }
  int outputs() const { return gate == Gate::kNone ? rows() : rows() / 2; }
};

// Weights in a layout that is private to the back end that loaded them.
class Matrix {
 public:
  virtual ~Matrix() = default;
};

struct LinearSpec {
  std::shared_ptr<const Matrix> matrix;
  const float* bias = nullptr;  // [outputs] in the back end's memory; not with a gate
  int max_rows = 0;             // of any input
};

// The norm before a product and the residual sum after it belong to the op, because at small
// batches a launch costs as much as the product.
struct LinearArguments {
  Tensor input;             // [rows, inputs] float32 with a norm, else of the activation type
  Norm norm;                // applied to the input first
  Tensor output;            // [rows, outputs] float32 or of the activation type
  bool accumulate = false;  // add to `output`, which is then float32
};

class LinearOp : public Op {
 public:
  virtual void run(const LinearArguments& arguments) const = 0;
};

struct EmbeddingSpec {
  std::shared_ptr<const Matrix> matrix;  // [vocabulary, width]; a tied head shares it
  float scale = 1;
};

class EmbeddingOp : public Op {
 public:
  // Row i of `output`, in float32, becomes the scaled row `tokens[i]` of the matrix.
  virtual void run(const TokenId* tokens, Tensor output) const = 0;
};

}  // namespace sapwood
