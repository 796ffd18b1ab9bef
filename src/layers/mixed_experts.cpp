#include "layers/mixed_experts.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/strings.h"
#include "layers/mixed_formats.h"

namespace sapwood {
namespace {

class ExpertRuns final : public OpenExpertsOp {
 public:
  explicit ExpertRuns(std::vector<std::unique_ptr<ExpertsOp>> runs) : runs_(std::move(runs)) {}

  std::string kernels() const override {
    return format("{} runs of one format each, the first on {}", runs_.size(),
                  runs_.front()->kernels());
  }

  void run_open(const ExpertsArguments& arguments, const ExpertOpening& opening) const override {
    SAPWOOD_CHECK(!arguments.norm);
    ExpertsArguments part = arguments;
    for (const std::unique_ptr<ExpertsOp>& op : runs_) {
      opening ? static_cast<const OpenExpertsOp&>(*op).run_open(part, opening) : op->run(part);
      part.accumulate = true;
    }
  }

 private:
  std::vector<std::unique_ptr<ExpertsOp>> runs_;
};

// Gates and ups get one description if they can, and with a bias, which they share, if they cannot.
ExpertsSpec unified(ExpertsSpec spec) {
  const auto stacks = [](const ExpertWeights& expert) {
    return formats_agree(expert.projections.front(), expert.projections.back());
  };
  const bool can_stack = std::ranges::all_of(spec.experts, stacks);
  std::vector<WeightSource*> sides[3];  // gates, ups and downs
  for (ExpertWeights& expert : spec.experts) {
    for (size_t part = 0; part < expert.projections.size(); ++part) {
      sides[can_stack || spec.projection_bias != nullptr ? 0 : part].push_back(
          &expert.projections[part]);
    }
    sides[2].push_back(&expert.down);
  }
  for (const std::vector<WeightSource*>& side : sides) {
    if (!side.empty()) {
      const bool is_forced = &side == sides && !can_stack && spec.projection_bias != nullptr;
      unify(side, is_forced ? Orders::kMustAgree : Orders::kMayDiffer);
    }
  }
  return spec;
}

ExpertsSpec run_of(const ExpertsSpec& whole, int first, int count) {
  const auto skip = [first](const float* bias, int64_t outputs) {
    return bias != nullptr ? bias + first * outputs : nullptr;
  };
  return {.experts = {whole.experts.begin() + first, whole.experts.begin() + first + count},
          .activation = whole.activation,
          .projection_bias = skip(whole.projection_bias,
                                  int64_t{whole.activation.projections()} * whole.inner_width()),
          .down_bias = skip(whole.down_bias, whole.width()),
          .slots = whole.slots,
          .max_tokens = whole.max_tokens,
          .first_expert = whole.first_expert + first,
          .layer_experts = whole.held().choices()};
}

// How many experts from the first on agree.
int run_length(std::span<const ExpertWeights> experts) {
  const auto odd = std::ranges::find_if(
      experts, [&](const ExpertWeights& expert) { return !formats_agree(expert, experts[0]); });
  return static_cast<int>(odd - experts.begin());
}

}  // namespace

bool formats_agree(const ExpertWeights& first, const ExpertWeights& second) {
  const auto agree = [](const WeightSource& one, const WeightSource& other) {
    return formats_agree(one, other, Orders::kMayDiffer);
  };
  return agree(first.down, second.down) &&
         std::ranges::equal(first.projections, second.projections, agree);
}

bool are_mixed(std::span<const ExpertWeights> experts) {
  return run_length(experts) < std::ssize(experts);
}

template <class Op>
std::unique_ptr<Op> bind_mixed_experts(const ExpertsSpec& spec, const ExpertsBinder<Op>& bind) {
  if (!are_mixed(spec.experts)) {
    return bind(unified(spec));
  }
  std::vector<std::unique_ptr<ExpertsOp>> runs;
  for (int first = 0; first < std::ssize(spec.experts);) {
    const int count = run_length(std::span(spec.experts).subspan(first));
    runs.push_back(bind(unified(run_of(spec, first, count))));
    first += count;
  }
  return std::make_unique<ExpertRuns>(std::move(runs));
}

template std::unique_ptr<ExpertsOp> bind_mixed_experts(const ExpertsSpec&,
                                                       const ExpertsBinder<ExpertsOp>&);
template std::unique_ptr<OpenExpertsOp> bind_mixed_experts(const ExpertsSpec&,
                                                           const ExpertsBinder<OpenExpertsOp>&);

}  // namespace sapwood
