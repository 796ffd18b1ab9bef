// A layer's experts with quantized weights. Some of its products may have plain ones.
#include <algorithm>
#include <iterator>
#include <optional>

#include "backend/cuda/expert_costs.h"
#include "backend/cuda/expert_scratch.h"
#include "backend/cuda/expert_table.h"
#include "backend/cuda/kernels/open_experts.h"
#include "backend/cuda/kernels/tile_product.h"
#include "backend/cuda/quantized.h"
#include "backend/cuda/tiled_weights.h"
#include "base/strings.h"
#include "ops/expert_formats.h"

namespace sapwood::cuda {
namespace {

// One product, for all experts.
class Stage {
 public:
  // `shape` has no weights yet.
  Stage(Context& context, std::vector<WeightSource> parts, int experts, const ExpertProduct& shape)
      : plain_(shape),
        tiled_(load_tiles(context, parts, {experts, shape.gated(), MatrixKind::kExperts})) {
    if (!tiled_) {
      matrix_ =
          std::static_pointer_cast<const DeviceMatrix>(load_matrix(context, {std::move(parts)}));
      plain_.weights = matrix_->weights;
    }
  }

  const TiledWeights* tiled() const { return tiled_.get(); }
  std::string description() const { return tiled_ ? tiled_->description() : "bfloat16"; }
  bool is_ordered() const { return tiled_ && tiled_->is_ordered; }
  bool can_round() const { return tiled_ && tiled_->tiles.format.rounded_inputs != Element::kNone; }

  RoundedRows rounded_rows(const Scratch& room, int rows) const {
    return {tiled_->tiles.format.rounded_inputs, room.data<uint8_t>(), rows, tiled_->tiles.steps()};
  }

  TileProduct product(const LinearArguments& arguments) const {
    const Nonlinearity nonlinearity = plain_.gated()     ? Nonlinearity::kSwiglu
                                      : plain_.activates ? Nonlinearity::kRelu2
                                                         : Nonlinearity::kNone;
    return {arguments, tiled_->tiles, plain_.bias, nonlinearity, plain_.activation};
  }

  // Of bfloat16 rows.
  void multiply(const Queue& queue, const SortedPairs& sorted, Tensor input, Tensor output) const {
    const bool hopper = queue.generation == 9;
    if (!tiled_) {
      const GroupedProduct grouped{plain_, sorted, input, output};
      hopper ? hopper_grouped_gemm(queue, grouped) : grouped_gemm(queue, grouped, kLargeTile);
    } else if (hopper) {
      hopper_tile_gemm(queue, product({input, {}, output}), work_of(sorted, kLargestHopperWork));
    } else {
      tile_gemm(queue, product({input, {}, output}), work_of(sorted, kLargestPortableWork));
    }
  }

  static TileWork work_of(const SortedPairs& sorted, const TileWork& largest) {
    return {sorted.tile_rows, largest.tile_bands, 1,
            sorted.tiles,     sorted.tile_count,  sorted.max_tiles()};
  }

 private:
  ExpertProduct plain_;
  std::shared_ptr<const TiledWeights> tiled_;
  std::shared_ptr<const DeviceMatrix> matrix_;
};

// If not, the projections are left side by side, and activated in a pass of their own.
bool activates_in_product(const ExpertsSpec& spec, bool is_open) {
  return !is_open && !has_separate_gates(spec);
}

// One, or the gates and then the ups.
std::vector<Stage> first_stages(Context& context, const ExpertsSpec& spec, bool is_open) {
  const bool activates = activates_in_product(spec, is_open);
  const int count = has_separate_gates(spec) ? 2 : 1;
  const int outputs = spec.inner_width() * (activates ? 1 : spec.activation.projections() / count);
  std::vector<Stage> stages;
  for (int index = 0; index < count; ++index) {
    std::vector<WeightSource> parts;
    for (const ExpertWeights& expert : spec.experts) {
      std::ranges::copy(first_products(expert, count > 1)[index], std::back_inserter(parts));
    }
    stages.emplace_back(
        context, std::move(parts), spec.held().count,
        ExpertProduct{{}, spec.projection_bias, outputs, activates, spec.activation});
  }
  return stages;
}

std::vector<WeightSource> all_downs(const ExpertsSpec& spec) {
  std::vector<WeightSource> parts(spec.experts.size());
  std::ranges::transform(spec.experts, parts.begin(), &ExpertWeights::down);
  return parts;
}

enum class Method : uint8_t { kGemv, kFewRows, kManyRows, kRounded };

std::string method_name(Method method) {
  constexpr const char* kNames[] = {"gemv", "few-rows", "many-rows", "8-bit"};
  return kNames[static_cast<int>(method)];
}

// A GEMV for a few tokens. Otherwise: sort, dispatch, up, down, combine.
class Experts : public OpenExpertsOp {
 public:
  Experts(Context& context, const ExpertsSpec& spec, bool is_open)
      : context_(context),
        separate_activation_(activates_in_product(spec, is_open) ? std::nullopt
                                                                 : std::optional(spec.activation)),
        held_(spec.held()),
        slots_(spec.slots),
        inner_width_(spec.inner_width()),
        ups_(first_stages(context, spec, is_open)),
        down_(context, all_downs(spec), held_.count, {{}, spec.down_bias, spec.width()}),
        scratch_(context, spec, kFewRows),
        methods_(
            context, ExpertShape::of(spec, formats() + (can_round() ? ", 8-bit inputs" : "")),
            [this](int tokens) { return usable_methods(tokens); }, method_name) {
    const int most_pairs = spec.max_tokens * slots_;
    if (separate_activation_ || down_.is_ordered()) {
      projected_rows_.require(int64_t{2} * most_pairs * inner_width_ *
                              (separate_activation_ ? spec.activation.projections() : 1));
    }
    if (can_round()) {
      Scratch& outer = scratch_.outer_memory();
      outer.require(up_.rounded_rows(outer, most_pairs).bytes());
      rounded_inner_rows_.require(down_.rounded_rows(rounded_inner_rows_, most_pairs).bytes());
    }
  }

  std::string kernels() const override {
    return sapwood::format("{}: gemv for few tokens, then grouped {}{}, as {}", formats(),
                           context_.queue().generation == 9 ? "wgmma" : "mma",
                           can_round() ? ", on 8-bit inputs for large batches" : "",
                           methods_.origin());
  }

  Tunable* tunable() override { return &methods_; }

  void run_open(const ExpertsArguments& arguments, const ExpertOpening& opening) const override {
    const Queue& queue = context_.queue();
    const int tokens = arguments.input.rows;
    const Tensor inner = scratch_.inner_rows(tokens);
    const Method method = methods_.choose(tokens);
    if (method == Method::kGemv) {
      tile_gemv(queue, up_.product({arguments.input, arguments.norm, inner}),
                down_.product({inner, {}, arguments.output, arguments.accumulate}),
                arguments.routing, slots_);
      return;
    }
    const Tensor outer = scratch_.outer_rows(tokens);
    const TileWork& largest = queue.generation == 9 ? kLargestHopperWork : kLargestPortableWork;
    const SortedPairs sorted =
        scratch_.sorted_pairs(tokens, method == Method::kFewRows ? kFewRows : largest.tile_rows);
    sort_pairs(queue, arguments.routing, sorted);
    if (method == Method::kRounded) {
      multiply_rounded(arguments, sorted, inner, outer);
    } else {
      multiply_up(arguments, opening, sorted, outer, inner);
      multiply_down(arguments.routing, sorted, inner, outer);
    }
    combine(queue, arguments, sorted, outer);
  }

 private:
  static constexpr int kFewRows = 32;

  std::string formats() const {
    std::vector<std::string> names{ups_.front().description(), ups_.back().description(),
                                   down_.description()};
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return join(names, " and ");
  }

  bool can_round() const {
    return !separate_activation_ && context_.queue().generation == 9 && up_.can_round() &&
           down_.can_round();
  }

  bool can_use_gemv(int tokens) const {
    return !separate_activation_ && !held_.is_partial() && up_.tiled() != nullptr &&
           down_.tiled() != nullptr &&
           tile_gemv_fits(context_.queue(), up_.tiled()->tiles, down_.tiled()->tiles, tokens,
                          slots_);
  }

  bool gemv_wins(int tokens) const {
    constexpr double kSortingBytes = 45e6;  // what could be read during the three more launches
    if (!can_use_gemv(tokens)) {
      return false;
    }
    const TiledMatrix& up = up_.tiled()->tiles;
    const TiledMatrix& down = down_.tiled()->tiles;
    const double in_use = experts_in_use(held_, slots_, tokens);
    const double reread_bytes =
        (tokens * slots_ - in_use) * static_cast<double>(up.member_bytes() + down.member_bytes());
    return reread_bytes <= kSortingBytes;
  }

  std::vector<Method> usable_methods(int tokens) const {
    if (context_.options.deterministic) {
      return {Method::kManyRows};
    }
    std::vector<Method> methods = {Method::kFewRows, Method::kManyRows};
    if (can_round()) {
      methods.push_back(Method::kRounded);
    }
    if (can_use_gemv(tokens)) {
      methods.push_back(Method::kGemv);
    }
    std::ranges::stable_partition(
        methods, [modeled = modeled_method(tokens)](Method method) { return method == modeled; });
    return methods;
  }

  Method modeled_method(int tokens) const {
    if (gemv_wins(tokens)) {
      return Method::kGemv;
    }
    const int mean_rows = tokens * slots_ / held_.choices();
    if (tokens <= kFewRows || mean_rows <= kFewRows / 3) {
      return Method::kFewRows;
    }
    return can_round() ? Method::kRounded : Method::kManyRows;
  }

  void multiply_up(const ExpertsArguments& arguments, const ExpertOpening& opening,
                   const SortedPairs& sorted, Tensor outer, Tensor inner) const {
    const Queue& queue = context_.queue();
    const Tensor projected = separate_activation_
                                 ? Tensor::dense(projected_rows_.data(), DType::kBF16, inner.rows,
                                                 separate_activation_->projections() * inner_width_)
                                 : inner;
    const int outputs = projected.columns / static_cast<int>(ups_.size());
    for (int index = 0; index < std::ssize(ups_); ++index) {
      if (const Stage& up = ups_[index]; up.is_ordered()) {
        arrange_inputs(queue, up.product({arguments.input, arguments.norm}), arguments.routing,
                       sorted, /*is_sorted=*/false, outer);
      } else if (index == 0 || ups_[0].is_ordered()) {  // else the gates left the right rows
        dispatch(queue, arguments, sorted, outer);
      }
      ups_[index].multiply(queue, sorted, outer, projected.column_range(index * outputs, outputs));
    }
    if (separate_activation_) {
      activate_pairs(queue,
                     {*separate_activation_, opening, sorted.rows, slots_, projected, inner});
    }
  }

  void multiply_down(Routing routing, const SortedPairs& sorted, Tensor inner, Tensor outer) const {
    if (down_.is_ordered()) {
      const Tensor arranged =
          Tensor::dense(projected_rows_.data(), DType::kBF16, inner.rows, inner.columns);
      arrange_inputs(context_.queue(), down_.product({inner}), routing, sorted, /*is_sorted=*/true,
                     arranged);
      inner = arranged;
    }
    down_.multiply(context_.queue(), sorted, inner, outer);
  }

  // Dispatch rounds the inputs, and a gate the inner rows.
  void multiply_rounded(const ExpertsArguments& arguments, const SortedPairs& sorted, Tensor inner,
                        Tensor outer) const {
    const Queue& queue = context_.queue();
    const TileWork work = Stage::work_of(sorted, kLargestHopperWork);
    const RoundedRows rounded_outer = up_.rounded_rows(scratch_.outer_memory(), sorted.pairs);
    const RoundedRows rounded_inner = down_.rounded_rows(rounded_inner_rows_, sorted.pairs);
    round_inputs(queue, up_.product({arguments.input, arguments.norm}), sorted.rows, rounded_outer);
    if (const TileProduct up = up_.product({outer, {}, inner}); up.weights.gated) {
      byte_gemm(queue, up, work, rounded_outer, rounded_inner);
    } else {
      byte_gemm(queue, up, work, rounded_outer);
      round_inputs(queue, down_.product({inner}), nullptr, rounded_inner);
    }
    byte_gemm(queue, down_.product({inner, {}, outer}), work, rounded_inner);
  }

  Context& context_;
  std::optional<Activation> separate_activation_;
  HeldExperts held_;
  int slots_;
  int inner_width_;
  std::vector<Stage> ups_;
  const Stage& up_ = ups_.front();
  Stage down_;
  ExpertScratch scratch_;
  KernelChoice<Method> methods_;
  Scratch& projected_rows_ = context_.scratch["gate pairs"];
  Scratch& rounded_inner_rows_ = context_.scratch["rounded gate outputs"];
};

}  // namespace

std::unique_ptr<ExpertsOp> bind_quantized_experts(Context& context, const ExpertsSpec& spec) {
  const ExpertWeights& first = spec.experts.front();
  if (!first.projections.front().quantized && !first.projections.back().quantized &&
      !first.down.quantized) {
    return nullptr;
  }
  return std::make_unique<Experts>(context, spec, /*is_open=*/false);
}

std::unique_ptr<OpenExpertsOp> bind_open_experts(Context& context, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(context, spec, /*is_open=*/true);
}

}  // namespace sapwood::cuda
