// A layer's experts with quantized weights. Some of its products may have plain ones.
#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <optional>

#include "backend/cuda/expert_costs.h"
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

class MethodChoice final : public ExpertTable {
 public:
  // Gives the methods that can run so many tokens, the one to take without a table first.
  using Usable = std::function<std::vector<Method>(int tokens)>;

  MethodChoice(Context& context, const ExpertShape& shape, Usable usable)
      : ExpertTable(context, shape), usable_(std::move(usable)) {}

  Method choose(int tokens) const {
    const std::vector<Method> methods = usable_(tokens);
    const std::string* listed = listed_kernel(tokens);
    const auto found = listed ? std::ranges::find(methods, *listed, name_of) : methods.end();
    return found != methods.end() ? *found : methods.front();
  }

  std::vector<std::string> candidates(int tokens) const override {
    const std::vector<Method> methods = usable_(tokens);
    std::vector<std::string> names(methods.size());
    std::ranges::transform(methods, names.begin(), name_of);
    return names;
  }

 private:
  static std::string name_of(Method method) {
    constexpr const char* kNames[] = {"gemv", "few-rows", "many-rows", "8-bit"};
    return kNames[static_cast<int>(method)];
  }

  Usable usable_;
};

class Experts : public OpenExpertsOp {
 public:
  Experts(Context& context, const ExpertsSpec& spec, bool is_open)
      : context_(context),
        separate_activation_(activates_in_product(spec, is_open) ? std::nullopt
                                                                 : std::optional(spec.activation)),
        held_(spec.held()),
        slots_(spec.slots),
        width_(spec.width()),
        inner_width_(spec.inner_width()),
        ups_(first_stages(context, spec, is_open)),
        down_(context, all_downs(spec), held_.count, {{}, spec.down_bias, width_}),
        methods_(context, ExpertShape::of(spec, formats() + (can_round() ? ", 8-bit inputs" : "")),
                 [this](int tokens) { return usable_methods(tokens); }) {
    const SortedPairs most{.pairs = spec.max_tokens * slots_, .held = held_, .tile_rows = kFewRows};
    outer_rows_.require(int64_t{2} * most.pairs * width_);
    inner_rows_.require(int64_t{2} * most.pairs * inner_width_);
    pair_rows_.require((1 + most.pairs) * sizeof(int32_t));
    row_tiles_.require(most.max_tiles() * sizeof(RowTile));
    if (separate_activation_ || down_.is_ordered()) {
      projected_rows_.require(int64_t{2} * most.pairs * inner_width_ *
                              (separate_activation_ ? spec.activation.projections() : 1));
    }
    if (can_round()) {
      outer_rows_.require(up_.rounded_rows(outer_rows_, most.pairs).bytes());
      rounded_inner_rows_.require(down_.rounded_rows(rounded_inner_rows_, most.pairs).bytes());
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
    const int pairs = arguments.input.rows * slots_;
    const Tensor inner = Tensor::dense(inner_rows_.data(), DType::kBF16, pairs, inner_width_);
    const Method method = methods_.choose(arguments.input.rows);
    if (method == Method::kGemv) {
      tile_gemv(queue, up_.product({arguments.input, arguments.norm, inner}),
                down_.product({inner, {}, arguments.output, arguments.accumulate}),
                arguments.routing, slots_);
      return;
    }
    // The same rows hold the input on the way up, and the output on the way down.
    const Tensor outer = Tensor::dense(outer_rows_.data(), DType::kBF16, pairs, width_);
    const TileWork& largest = queue.generation == 9 ? kLargestHopperWork : kLargestPortableWork;
    const SortedPairs sorted{
        .rows = pair_rows_.data<int32_t>() + 1,
        .tiles = row_tiles_.data<RowTile>(),
        .tile_count = pair_rows_.data<int32_t>(),
        .pairs = pairs,
        .held = held_,
        .tile_rows = method == Method::kFewRows ? kFewRows : largest.tile_rows};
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
    const double in_use =
        held_.count * (1 - std::pow(1 - static_cast<double>(slots_) / held_.count, tokens));
    const double read_again =
        (tokens * slots_ - in_use) * static_cast<double>(up.member_bytes() + down.member_bytes());
    return read_again <= kSortingBytes;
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
        methods, [modeled = choose_method(tokens)](Method method) { return method == modeled; });
    return methods;
  }

  Method choose_method(int tokens) const {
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
      } else if (index == 0 || ups_[0].is_ordered()) {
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
    const RoundedRows rounded_outer = up_.rounded_rows(outer_rows_, sorted.pairs);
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
  int width_;
  int inner_width_;
  std::vector<Stage> ups_;
  const Stage& up_ = ups_.front();
  Stage down_;
  MethodChoice methods_;
  Scratch& outer_rows_ = context_.scratch["experts' outer rows"];
  Scratch& inner_rows_ = context_.scratch["experts' inner rows"];
  Scratch& projected_rows_ = context_.scratch["gate pairs"];
  Scratch& rounded_inner_rows_ = context_.scratch["rounded gate outputs"];
  Scratch& pair_rows_ = context_.scratch["experts' sorted pairs"];  // after the count of tiles
  Scratch& row_tiles_ = context_.scratch["experts' row tiles"];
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
