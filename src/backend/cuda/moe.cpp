#include "backend/cuda/moe.h"

#include "backend/cuda/expert_costs.h"
#include "backend/cuda/kernels/ordered_gemv.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

class Experts : public ExpertsOp {
 public:
  Experts(Context& context, const ExpertsSpec& spec)
      : context_(context), tiles_(context, spec, layer_) {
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
    const SortedPairs most = sorted_pairs(spec.max_tokens, kSmallTile);
    outer_rows_.require(int64_t{2} * most.pairs * spec.width());
    inner_rows_.require(int64_t{2} * most.pairs * spec.inner_width());
    pair_rows_.require((1 + most.pairs) * sizeof(int32_t));
    row_tiles_.require(most.max_tiles() * sizeof(RowTile));
  }

  std::string kernels() const override {
    return sapwood::format("gemv for few tokens, then grouped mma{}, as {}",
                           context_.queue().generation == 9 ? " or wgmma" : "", tiles_.origin());
  }

  Tunable* tunable() override { return &tiles_; }

  void run(const ExpertsArguments& arguments) const override {
    const Queue& queue = context_.queue();
    const int pairs = arguments.input.rows * layer_.slots;
    const Tensor inner = Tensor::dense(inner_rows_.data(), DType::kBF16, pairs, layer_.up.outputs);
    const std::optional<TileSize> size = tiles_.choose(arguments.input.rows);
    if (!size) {
      (context_.options.deterministic ? ordered_expert_gemv : expert_gemv)(queue, layer_, arguments,
                                                                           inner);
      return;
    }
    // The same rows hold the input on the way up, and the output on the way down.
    const Tensor outer = Tensor::dense(outer_rows_.data(), DType::kBF16, pairs, layer_.up.inputs());
    SortedPairs sorted = sorted_pairs(arguments.input.rows, *size);
    sorted.tile_count = pair_rows_.data<int32_t>();
    sorted.rows = sorted.tile_count + 1;
    sorted.tiles = row_tiles_.data<RowTile>();
    sort_pairs(queue, arguments.routing, sorted);
    dispatch(queue, arguments, sorted, outer);
    for (const GroupedProduct& product : {GroupedProduct{layer_.up, sorted, outer, inner},
                                          GroupedProduct{layer_.down, sorted, inner, outer}}) {
      size == kHopperTile ? hopper_grouped_gemm(queue, product)
                          : grouped_gemm(queue, product, *size);
    }
    combine(queue, arguments, sorted, outer);
  }

 private:
  // Loads matrices of one shape, one below another.
  Tensor stack(const std::vector<const WeightSource*>& parts) {
    const auto rows = static_cast<int>(parts.front()->rows());
    const auto columns = static_cast<int>(parts.front()->columns());
    const auto count = static_cast<int>(parts.size());
    if (columns % 8 != 0) {
      throw StartupError(
          "the CUDA back end needs a multiple of 8 for the columns of {}, not {}; try --device cpu",
          parts.front()->name, columns);
    }
    const Buffer& memory = memory_.emplace_back(
        context_.device.allocate_matrix(int64_t{2} * count * rows * columns, MatrixKind::kExperts));
    const Tensor matrix = Tensor::dense(memory.get(), DType::kBF16, count * rows, columns);
    for (int part = 0; part < count; ++part) {
      context_.loader.load(*parts[part], matrix.row_range(part * rows, rows), memory);
    }
    return matrix;
  }

  SortedPairs sorted_pairs(int tokens, TileSize size) const {
    return {.pairs = tokens * layer_.slots, .held = layer_.held, .tile_rows = size.rows};
  }

  Context& context_;
  std::vector<Buffer> memory_;
  ExpertLayer layer_;
  TileChoice tiles_;
  Scratch& outer_rows_ = context_.scratch["experts' outer rows"];
  Scratch& inner_rows_ = context_.scratch["experts' inner rows"];
  Scratch& pair_rows_ = context_.scratch["experts' sorted pairs"];  // after the count of tiles
  Scratch& row_tiles_ = context_.scratch["experts' row tiles"];
};

}  // namespace

std::unique_ptr<ExpertsOp> bind_experts(Context& context, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(context, spec);
}

}  // namespace sapwood::cuda
