#include "layers/adaptation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sapwood {

std::string target_of(std::string_view module) {
  const std::string_view name = module.substr(module.rfind('.') + 1);
  if (name == "q_proj" || name == "k_proj" || name == "v_proj") {
    return "qkv_proj";
  }
  return std::string(name == "gate_proj" || name == "up_proj" ? "gate_up_proj" : name);
}

Adaptation::Adaptation(AdaptationOptions options, int alignment_columns)
    : options_(std::move(options)), alignment_columns_(alignment_columns) {}

std::optional<LowRankSite> Adaptation::add(std::vector<Projection> parts, Gate gate) {
  LowRankSite site{.first_term = static_cast<int>(projections_.size()),
                   .inputs = parts.front().own_inputs.count,
                   .gate = gate};
  bool is_wanted = false;
  for (const Projection& part : parts) {
    if (site.parts == LowRankSite::kMaxParts || part.own_outputs.count % alignment_columns_ != 0) {
      break;
    }
    site.starts[site.parts + 1] = site.starts[site.parts] + part.own_outputs.count;
    site.parts += 1;
    const std::string target = target_of(part.module);
    possible_targets_.insert(target);
    is_wanted |= options_.targets.empty() || options_.targets.contains(target);
  }
  if (!is_wanted) {
    return std::nullopt;
  }
  std::move(parts.begin(), parts.begin() + site.parts, std::back_inserter(projections_));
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
