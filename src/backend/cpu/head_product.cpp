// Products with one small matrix for each head. A task is one head for a run of tokens.
#include "backend/cpu/latent.h"
#include "backend/cpu/small_product.h"
#include "backend/ref/latent.h"
#include "format/weight_views.h"

namespace sapwood::cpu {
namespace {

class HeadProduct final : public HeadProductOp {
 public:
  HeadProduct(Backend& backend, Workers& workers, const MatrixSpec& spec)
      : workers_(workers),
        product_(workers, spec.inputs(), spec.parts.front().rows() * int64_t{sizeof(float)}) {
    if (const auto& weight = spec.parts.front().quantized) {
      output_order_ = weight->output_order;
    }
    for (const WeightSource& part : spec.parts) {
      heads_.push_back(
          backend.load_matrix({{output_order_.empty() ? part : in_stored_order(part)}}));
    }
  }

  std::string kernels() const override { return matrix_of(0).kernels(); }

  void run(Tensor input, Tensor output) const override {
    const int runs = ceil_div(input.rows, SmallProduct::kMaxRows);
    workers_.pool.run(static_cast<int>(heads_.size()) * runs, [&](int task, int thread) {
      const int head = task / runs;
      const int first = task % runs * SmallProduct::kMaxRows;
      const int rows = std::min(SmallProduct::kMaxRows, input.rows - first);
      const PackedMatrix& matrix = matrix_of(head);
      const Tensor own =
          output.row_range(first, rows).column_range(head * matrix.outputs(), matrix.outputs());
      product_.multiply(
          thread, matrix,
          input.row_range(first, rows).column_range(head * matrix.inputs(), matrix.inputs()), own);
      ref::restore_order(output_order_, own, reinterpret_cast<float*>(product_.spare(thread)));
    });
  }

 private:
  const PackedMatrix& matrix_of(int head) const {
    return static_cast<const PackedMatrix&>(*heads_[head]);
  }

  Workers& workers_;
  SmallProduct product_;
  std::vector<std::shared_ptr<const Matrix>> heads_;
  std::vector<int32_t> output_order_;
};

}  // namespace

std::unique_ptr<HeadProductOp> make_head_product(Backend& backend, Workers& workers,
                                                 const MatrixSpec& spec) {
  return std::make_unique<HeadProduct>(backend, workers, spec);
}

}  // namespace sapwood::cpu
