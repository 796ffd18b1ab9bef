// Matrices on the GPU, and the choice of a kernel for each product.
#include "backend/cuda/context.h"
#include "backend/cuda/kernels/gemm_hopper.h"
#include "backend/cuda/kernels/gemv.h"
#include "backend/cuda/kernels/ordered_gemv.h"
#include "backend/cuda/kernels/ordered_product.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/skinny_gemm.h"
#include "backend/cuda/vector_width.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

class Embedding : public EmbeddingOp {
 public:
  Embedding(Context& context, const EmbeddingSpec& spec)
      : context_(context),
        matrix_(std::static_pointer_cast<const DeviceMatrix>(spec.matrix)),
        scale_(spec.scale) {}

  std::string kernels() const override { return "embed"; }

  void run(const TokenId* tokens, Tensor output) const override {
    embed(context_.queue(), matrix_->weights, scale_, tokens, output);
  }

 private:
  Context& context_;
  std::shared_ptr<const DeviceMatrix> matrix_;
  float scale_;
};

class RmsNorm : public NormOp {
 public:
  explicit RmsNorm(Context& context) : context_(context) {}

  std::string kernels() const override { return "normalize"; }

  void run(const Norm& norm, Tensor input, Tensor output, bool accumulate) const override {
    normalize(context_.queue(), norm, input, output, accumulate);
  }

 private:
  Context& context_;
};

class Linear : public LinearOp {
 public:
  Linear(Context& context, const LinearSpec& spec)
      : context_(context),
        matrix_(std::static_pointer_cast<const DeviceMatrix>(spec.matrix)),
        bias_(spec.bias),
        gemv_rows_((context.options.deterministic ? ordered_gemv_max_rows : gemv_max_rows)(
            context.queue(), matrix_->weights.columns)) {
    normalized_rows_.require(int64_t{2} * spec.max_rows * matrix_->weights.columns);
    rounded_bias_.require(bias_ != nullptr ? int64_t{2} * matrix_->weights.rows : 0);
    if (matrix_->gate != Gate::kNone) {
      gate_pairs_.require(int64_t{2} * spec.max_rows * matrix_->weights.rows);
    }
  }

  std::string kernels() const override {
    if (context_.options.deterministic) {
      return sapwood::format("gemv up to {} rows, then wgmma, in one order", gemv_rows_);
    }
    const bool hopper = context_.queue().generation == 9;
    return sapwood::format("gemv up to {} rows, mma up to {}, then {}cuBLASLt", gemv_rows_,
                           kMaxSkinnyRows, hopper ? "wgmma or " : "");
  }

  void run(const LinearArguments& arguments) const override {
    const Queue& queue = context_.queue();
    Product product{arguments, matrix_->weights, bias_, matrix_->gate};
    const int rows = product.input.rows;
    if (rows <= gemv_rows_) {
      (context_.options.deterministic ? ordered_gemv : gemv)(queue, product);
      return;
    }
    if (product.norm) {
      product.input =
          Tensor::dense(normalized_rows_.data(), DType::kBF16, rows, arguments.input.columns);
      normalize_input(queue, product.norm, arguments.input, product.input);
    }
    if (hopper_gemm_wins(queue, product)) {
      hopper_gemm(queue, product);  // which sums in the same order as the next
    } else if (!context_.options.deterministic && rows <= kMaxSkinnyRows) {
      skinny_gemm(queue, product);
    } else if (context_.options.deterministic || ordered_product_wins(queue, product)) {
      ordered_product(queue, product);
    } else {
      run_on_blas(product);
    }
  }

 private:
  const void* bias_as(DType dtype) const {
    if (dtype == DType::kF32) {
      return bias_;
    }
    const Tensor row = Tensor::dense(rounded_bias_.data(), dtype, 1, matrix_->weights.rows);
    spread_bias(context_.queue(), bias_, row, /*accumulate=*/false);
    return row.data;
  }

  void run_on_blas(const Product& product) const {
    if (product.gate != Gate::kNone) {
      const Tensor pairs =
          Tensor::dense(gate_pairs_.data(), DType::kBF16, product.input.rows, product.weights.rows);
      context_.blas.multiply(product.input, product.weights, pairs, false);
      gate_pairs(context_.queue(), product.gate, pairs, product.output);
      return;
    }
    if (bias_ != nullptr) {
      if (context_.blas.multiply(product.input, product.weights, bias_as(product.output.dtype),
                                 product.output, product.accumulate)) {
        return;
      }
      spread_bias(context_.queue(), bias_, product.output, product.accumulate);
    }
    context_.blas.multiply(product.input, product.weights, product.output,
                           product.accumulate || bias_ != nullptr);
  }

  Context& context_;
  std::shared_ptr<const DeviceMatrix> matrix_;
  const float* bias_;
  int gemv_rows_;
  Scratch& normalized_rows_ = context_.scratch["normalized rows"];
  Scratch& rounded_bias_ = context_.scratch["rounded bias"];
  Scratch& gate_pairs_ = context_.scratch["gate pairs"];
};

}  // namespace

std::shared_ptr<const Matrix> load_matrix(Context& context, const MatrixSpec& spec) {
  const bool gated = spec.gate != Gate::kNone;
  require_vector_width(spec.inputs(), "the columns of " + spec.parts.front().name);
  if (gated) {
    require_vector_width(spec.outputs(), "the rows of " + spec.parts.front().name);
  }
  auto matrix = std::make_shared<DeviceMatrix>();
  matrix->memory =
      context.device.allocate_matrix(int64_t{2} * spec.rows() * spec.inputs(), MatrixKind::kDense);
  matrix->weights = Tensor::dense(matrix->memory.get(), DType::kBF16, spec.rows(), spec.inputs());
  matrix->gate = spec.gate;
  int first_row = 0;
  for (const WeightSource& part : spec.parts) {
    Tensor target = matrix->weights.row_range(first_row, static_cast<int>(part.rows()));
    target.stride *= gated ? 2 : 1;
    context.loader.load(part, target, matrix->memory);
    first_row += gated ? 1 : target.rows;
  }
  return matrix;
}

std::unique_ptr<EmbeddingOp> bind_embedding(Context& context, const EmbeddingSpec& spec) {
  return std::make_unique<Embedding>(context, spec);
}

std::unique_ptr<NormOp> bind_norm(Context& context, int width) {
  require_vector_width(width, "the width of a norm");
  return std::make_unique<RmsNorm>(context);
}

std::unique_ptr<LinearOp> bind_linear(Context& context, const LinearSpec& spec) {
  if (context.options.deterministic && context.queue().generation != 9) {
    throw StartupError("--enable-deterministic-inference needs a Hopper GPU, or --device cpu");
  }
  return std::make_unique<Linear>(context, spec);
}

}  // namespace sapwood::cuda
