#include "backend/cuda/moe.h"

#include "backend/cuda/expert_costs.h"
#include "backend/cuda/expert_scratch.h"
#include "backend/cuda/expert_table.h"
#include "backend/cuda/kernels/ordered_gemv.h"
#include "backend/cuda/vector_width.h"
#include "base/strings.h"

namespace sapwood::cuda {
namespace {

class Experts : public ExpertsOp {
 public:
  Experts(Context& context, const ExpertsSpec& spec)
      : context_(context),
        scratch_(context, spec, kSmallTile.rows),
        choice_(
            context, ExpertShape::of(spec, "bfloat16"),
            [this](int tokens) { return usable_expert_kernels(context_, layer_, tokens); },
            expert_kernel_name) {
    std::vector<const WeightSource*> projections;
    std::vector<const WeightSource*> downs;
    for (const ExpertWeights& expert : spec.experts) {
      for (const WeightSource& projection : expert.projections) {
        projections.push_back(&projection);
      }
      downs.push_back(&expert.down);
    }
    layer_ = {
        .up = {stack(projections), spec.projection_bias, spec.inner_width(), true, spec.activation},
        .down = {stack(downs), spec.down_bias, spec.width()},
        .held = spec.held(),
        .slots = spec.slots,
    };
  }

  std::string kernels() const override {
    return sapwood::format("gemv for few tokens, then grouped mma{}, as {}",
                           context_.queue().generation == 9 ? " or wgmma" : "", choice_.origin());
  }

  Tunable* tunable() override { return &choice_; }

  void run(const ExpertsArguments& arguments) const override {
    const Queue& queue = context_.queue();
    const int tokens = arguments.input.rows;
    const Tensor inner = scratch_.inner_rows(tokens);
    const ExpertKernel tile = choice_.choose(tokens);
    if (!tile) {
      const auto gemv = context_.options.deterministic ? ordered_expert_gemv : expert_gemv;
      gemv(queue, layer_, arguments, inner);
      return;
    }
    const Tensor outer = scratch_.outer_rows(tokens);
    const SortedPairs sorted = scratch_.sorted_pairs(tokens, tile->rows);
    sort_pairs(queue, arguments.routing, sorted);
    dispatch(queue, arguments, sorted, outer);
    for (const GroupedProduct& product : {GroupedProduct{layer_.up, sorted, outer, inner},
                                          GroupedProduct{layer_.down, sorted, inner, outer}}) {
      tile == kHopperTile ? hopper_grouped_gemm(queue, product)
                          : grouped_gemm(queue, product, *tile);
    }
    combine(queue, arguments, sorted, outer);
  }

 private:
  // Loads matrices of one shape, one below another.
  Tensor stack(const std::vector<const WeightSource*>& parts) {
    const auto rows = static_cast<int>(parts.front()->rows());
    const auto columns = static_cast<int>(parts.front()->columns());
    const auto count = static_cast<int>(parts.size());
    require_vector_width(columns, "the columns of " + parts.front()->name);
    const Buffer& memory = memory_.emplace_back(
        context_.device.allocate_matrix(int64_t{2} * count * rows * columns, MatrixKind::kExperts));
    const Tensor matrix = Tensor::dense(memory.get(), DType::kBF16, count * rows, columns);
    for (int part = 0; part < count; ++part) {
      context_.loader.load(*parts[part], matrix.row_range(part * rows, rows), memory);
    }
    return matrix;
  }

  Context& context_;
  std::vector<Buffer> memory_;
  ExpertLayer layer_;
  ExpertScratch scratch_;
  KernelChoice<ExpertKernel> choice_;
};

}  // namespace

std::unique_ptr<ExpertsOp> bind_experts(Context& context, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(context, spec);
}

}  // namespace sapwood::cuda
