#include "backend/cuda/expert_table.h"

#include "backend/cuda/shipped_tables.h"
#include "base/strings.h"

namespace sapwood::cuda {

ExpertShape ExpertShape::of(const ExpertsSpec& spec, std::string weight_format) {
  return {std::move(weight_format),
          static_cast<int>(spec.experts.size()),
          spec.slots,
          spec.width(),
          spec.inner_width(),
          spec.activation.gated(),
          spec.layer_experts};
}

std::string ExpertShape::key() const {
  const std::string part = layer_experts > 0 ? sapwood::format("-from{}", layer_experts) : "";
  return sapwood::format("{}-{}of{}-{}x{}-{}{}", weight_format, slots, experts, width, inner_width,
                         gated ? "gated" : "ungated", part);
}

ExpertTable::ExpertTable(Context& context, const ExpertShape& shape) : key_(shape.key()) {
  if (context.device.only_plans()) {
    return;
  }
  const auto [tuned, is_new] = context.tuned_tables.try_emplace(key_);
  if (is_new) {
    tuned->second = KernelTable::find(context.options.tuning_folder, context.device.name(), key_);
  }
  table_ = tuned->second ? tuned->second : find_shipped_table(context.device.name(), key_);
  if (table_) {
    origin_ = tuned->second ? "tuned" : "shipped";
  }
}

void ExpertTable::force(const std::string& kernel) {
  table_ = KernelTable{.rows = {{1, kernel}}};
}

const std::string* ExpertTable::listed_kernel(int tokens) const {
  return table_ ? &table_->kernel_for(tokens) : nullptr;
}

}  // namespace sapwood::cuda
