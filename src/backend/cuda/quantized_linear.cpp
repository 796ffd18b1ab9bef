// Dense products and lookups with quantized weights.
#include <algorithm>

#include "backend/cuda/kernels/tile_product.h"
#include "backend/cuda/product_costs.h"
#include "backend/cuda/quantized.h"
#include "backend/cuda/rounding_product.h"
#include "backend/cuda/tiled_weights.h"
#include "base/strings.h"
#include "ops/handover.h"

namespace sapwood::cuda {
namespace {

using Weights = std::shared_ptr<const TiledWeights>;

class Embedding : public EmbeddingOp {
 public:
  Embedding(Context& context, Weights table, float scale)
      : context_(context), table_(std::move(table)), scale_(scale) {}

  std::string kernels() const override { return "embed from " + table_->description(); }

  void run(const TokenId* tokens, Tensor output) const override {
    embed_tiles(context_.queue(), table_->tiles, scale_, tokens, output);
  }

 private:
  Context& context_;
  Weights table_;
  float scale_;
};

class Linear : public LinearOp, public Handover, public RoundingProduct {
 public:
  Linear(Context& context, Weights weights, const LinearSpec& spec)
      : context_(context),
        weights_(std::move(weights)),
        bias_(spec.bias),
        max_rows_(spec.max_rows) {
    const TiledMatrix& tiles = weights_->tiles;
    prepared_rows_.require(int64_t{2} * spec.max_rows * tiles.inputs);
    split_sums_.require(split_sum_bytes(tiles, spec.max_rows));
    if (rounds_inputs()) {
      prepared_rows_.require(rounded_rows(prepared_rows_, spec.max_rows).bytes());
    }
  }

  std::string kernels() const override {
    return sapwood::format("{}: {}{}{}", weights_->description(),
                           context_.options.deterministic ? "" : "gemv, then ",
                           context_.queue().generation == 9 ? "wgmma" : "mma",
                           rounds_inputs() ? ", on 8-bit inputs for large batches" : "");
  }

  void hand_over_to(LinearOp& consumer) override {
    auto* next = dynamic_cast<Linear*>(&consumer);
    if (next != nullptr && weights_->tiles.gated && rounds_inputs() && next->rounds_inputs()) {
      consumer_ = next;
      next->producer_ = this;
      next->leave_rounding();
    }
  }

  void leave_rounding() override {
    leaves_rounding_ = rounds_inputs() && weights_->tiles.outputs % 8 == 0;
    if (leaves_rounding_) {
      handed_rows_.require(rounded_rows(handed_rows_, max_rows_).bytes());
    }
  }

  RoundedRows handed_rows(int rows) const override {
    const bool is_handed =
        leaves_rounding_ &&
        plan_product(context_.queue(), weights_->tiles, rows, true).kernel == TileKernel::kBytes;
    return is_handed ? rounded_rows(handed_rows_, rows) : RoundedRows{};
  }

  void run(const LinearArguments& arguments) const override {
    const Queue& queue = context_.queue();
    TileProduct product = product_of(arguments);
    const ProductPlan plan = plan_for(arguments.output);
    if (plan.kernel == TileKernel::kGemv) {
      tile_gemv(queue, product);
      return;
    }
    const int rows = product.input.rows;
    RoundedRows rounded = producer_ == nullptr || producer_->hands_over(arguments.input)
                              ? handed_rows(rows)
                              : RoundedRows{};
    if (rounded) {
      SAPWOOD_CHECK(plan.kernel == TileKernel::kBytes);
    } else if (plan.kernel == TileKernel::kBytes) {
      rounded = rounded_rows(prepared_rows_, rows);
      round_inputs(queue, product, nullptr, rounded);
    } else if (product.norm || weights_->is_ordered) {
      const Tensor arranged =
          Tensor::dense(prepared_rows_.data(), DType::kBF16, rows, product.input.columns);
      arrange_inputs(queue, product, arranged);
      product.input = arranged;
    }
    if (plan.work.splits == 1) {
      multiply(product, plan, rounded);
      return;
    }
    const TileProduct bare = bare_sums(product, plan.work.splits);
    multiply(bare, plan, rounded);
    join_splits(queue, product, bare.output);
  }

 private:
  bool rounds_inputs() const {
    return context_.queue().generation == 9 && !context_.options.deterministic &&
           weights_->tiles.format.rounded_inputs != Element::kNone;
  }

  RoundedRows rounded_rows(const Scratch& room, int rows) const {
    const TiledMatrix& tiles = weights_->tiles;
    return {tiles.format.rounded_inputs, room.data<uint8_t>(), rows, tiles.steps()};
  }

  TileProduct product_of(const LinearArguments& arguments) const {
    const Nonlinearity nonlinearity = weights_->gate == Gate::kSilu       ? Nonlinearity::kSwiglu
                                      : weights_->gate == Gate::kGeluTanh ? Nonlinearity::kGeluTanh
                                                                          : Nonlinearity::kNone;
    return {arguments, weights_->tiles, bias_, nonlinearity};
  }

  ProductPlan plan_for(const Tensor& output) const {
    const bool vectors = has_vector_output(weights_->tiles, output);
    return context_.options.deterministic
               ? plan_ordered_product(context_.queue(), output.rows, vectors)
               : plan_product(context_.queue(), weights_->tiles, output.rows, vectors);
  }

  // Whether this op leaves its output rounded for its consumer, in place of writing it.
  bool hands_over(const Tensor& output) const {
    if (consumer_ == nullptr) {
      return false;
    }
    const auto [kernel, work] = plan_for(output);
    return kernel == TileKernel::kBytes && work.tile_bands == 16 && work.splits == 1 &&
           consumer_->handed_rows(output.rows);
  }

  // The same product, up to the sums of its splits.
  TileProduct bare_sums(const TileProduct& product, int splits) const {
    TileProduct bare{.weights = product.weights};
    bare.weights.outputs = product.weights.bands() * kBandRows;
    bare.weights.gated = false;
    bare.weights.row_scales = nullptr;
    bare.input = product.input;
    bare.output = Tensor::dense(split_sums_.data(), DType::kF32, splits * product.input.rows,
                                bare.weights.outputs);
    return bare;
  }

  void multiply(const TileProduct& product, const ProductPlan& plan,
                const RoundedRows& input) const {
    const Queue& queue = context_.queue();
    if (plan.kernel == TileKernel::kPortable) {
      tile_gemm(queue, product, plan.work);
    } else if (plan.kernel == TileKernel::kHopper) {
      hopper_tile_gemm(queue, product, plan.work);
    } else if (plan.kernel == TileKernel::kTall) {
      tall_tile_gemm(queue, product, plan.work);
    } else if (plan.work.splits == 1 && hands_over(product.output)) {
      byte_gemm(queue, product, plan.work, input, consumer_->handed_rows(input.rows));
    } else {
      byte_gemm(queue, product, plan.work, input);
    }
  }

  Context& context_;
  Weights weights_;
  const float* bias_;
  int max_rows_;
  bool leaves_rounding_ = false;
  const Linear* producer_ = nullptr;  // a gate, which rounds only in some of its tiles
  const Linear* consumer_ = nullptr;
  Scratch& prepared_rows_ = context_.scratch["normalized rows"];
  Scratch& handed_rows_ = context_.scratch["rounded gate outputs"];
  Scratch& split_sums_ = context_.scratch["split sums"];
};

class HeadProduct : public HeadProductOp {
 public:
  HeadProduct(Context& context, Weights weights) : context_(context), weights_(std::move(weights)) {
    if (const TiledMatrix& tiles = weights_->tiles; weights_->is_ordered) {
      arranged_rows_.require(int64_t{2} * context.options.max_tokens * tiles.members *
                             tiles.inputs);
    }
  }

  std::string kernels() const override { return weights_->description() + ": mma"; }

  void run(Tensor input, Tensor output) const override {
    if (weights_->is_ordered) {
      const Tensor arranged =
          Tensor::dense(arranged_rows_.data(), DType::kBF16, input.rows, input.columns);
      arrange_inputs(context_.queue(), {{.input = input}, weights_->tiles}, arranged);
      input = arranged;
    }
    TileWork work = kLargestPortableWork;
    work.tile_rows = std::min(work.tile_rows, round_up(input.rows, 16));
    tile_gemm(context_.queue(), {{.input = input, .output = output}, weights_->tiles}, work);
  }

 private:
  Context& context_;
  Weights weights_;
  Scratch& arranged_rows_ = context_.scratch["normalized rows"];
};

}  // namespace

std::shared_ptr<const Matrix> load_quantized_matrix(Context& context, const MatrixSpec& spec) {
  std::shared_ptr<TiledWeights> weights =
      load_tiles(context, spec.parts, {.gated = spec.gate != Gate::kNone});
  if (weights) {
    weights->gate = spec.gate;
  }
  return weights;
}

std::unique_ptr<EmbeddingOp> bind_quantized_embedding(Context& context, const EmbeddingSpec& spec) {
  const Weights table = std::dynamic_pointer_cast<const TiledWeights>(spec.matrix);
  return table ? std::make_unique<Embedding>(context, table, spec.scale) : nullptr;
}

std::unique_ptr<LinearOp> bind_quantized_linear(Context& context, const LinearSpec& spec) {
  const Weights weights = std::dynamic_pointer_cast<const TiledWeights>(spec.matrix);
  return weights ? std::make_unique<Linear>(context, weights, spec) : nullptr;
}

std::unique_ptr<HeadProductOp> bind_quantized_head_product(Context& context,
                                                           const MatrixSpec& spec) {
  const Weights weights =
      load_tiles(context, spec.parts,
                 {.members = static_cast<int>(spec.parts.size()), .allows_column_scales = true});
  return weights ? std::make_unique<HeadProduct>(context, weights) : nullptr;
}

}  // namespace sapwood::cuda
