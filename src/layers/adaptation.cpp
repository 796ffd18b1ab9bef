#include "layers/adaptation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/peft.h"

namespace sapwood {

std::string target_of(std::string_view module) {
  const std::string_view name = module.substr(module.rfind('.') + 1);
  if (name == "q_proj" || name == "k_proj" || name == "v_proj") {
    return "qkv_proj";
  }
  return std::string(name == "gate_proj" || name == "up_proj" ? "gate_up_proj" : name);
}

std::vector<std::string> targets_of(std::string_view module) {
  const auto has = [&](std::string_view part) { return module.find(part) != module.npos; };
  if (has(".experts.")) {
    return {AdaptationOptions::kRoutedExperts};
  }
  if (has(".shared_expert.") || has(".shared_experts.")) {
    return {AdaptationOptions::kSharedExperts, target_of(module)};
  }
  return {target_of(module)};
}

Adaptation::Adaptation(AdaptationOptions options) : options_(std::move(options)) {}

bool Adaptation::opts_in(const std::string& experts) {
  possible_targets_.insert(experts);
  return options_.targets.contains(experts);
}

bool Adaptation::wants(const Projection& part) {
  const std::string target = target_of(part.module);
  possible_targets_.insert(target);
  const std::set<std::string>& targets = options_.targets;
  return targets.empty() || targets.contains(AdaptationOptions::kAll) || targets.contains(target);
}

std::optional<LowRankSite> Adaptation::add(std::vector<Projection> parts, LowRankSite site) {
  site.first_term = static_cast<int>(projections_.size());
  site.parts = std::min(static_cast<int>(parts.size()) / site.members, LowRankSite::kMaxParts);
  parts.resize(int64_t{site.parts} * site.members);
  bool is_wanted = site.is_routed();
  for (Projection& part : parts) {
    part.module = usual_module_name(part.module);
    part.stacked.module = usual_module_name(part.stacked.module);
    is_wanted |= !site.is_routed() && wants(part);
  }
  if (!is_wanted) {
    return std::nullopt;
  }
  std::ranges::move(parts, std::back_inserter(projections_));
  const auto own = std::ranges::find(projections_.begin() + site.first_term, projections_.end(),
                                     false, &Projection::is_elsewhere);
  if (own == projections_.end()) {
    return std::nullopt;
  }
  site.inputs = own->own_inputs.count;
  for (int part = 0; part < site.parts; ++part) {
    site.starts[part + 1] = site.starts[part] + own[part].own_outputs.count;
  }
  if (site.kind == LowRankSite::Kind::kHeads) {  // visits count from this rank's first
    site.first_term = static_cast<int>(own - projections_.begin());
  }
  return sites_.emplace_back(site);
}

LowRankSpec Adaptation::spec() const {
  for (const std::string& target : options_.targets) {
    if (options_.must_exist && !possible_targets_.contains(target)) {
      const std::vector<std::string> possible(possible_targets_.begin(), possible_targets_.end());
      throw StartupError("--lora-target-modules names {}, but this model can adapt only {}", target,
                         join(possible, ", "));
    }
  }
  return {sites_, round_up(options_.max_rank, LowRankTerm::kRankStep), options_.device_adapters};
}

}  // namespace sapwood
