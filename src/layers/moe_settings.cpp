#include "layers/moe_settings.h"

#include <algorithm>

#include "base/error.h"

namespace sapwood {
namespace {

constexpr int kMaxInnerWidth = 1 << 18;  // so that the rows of all experts can be counted in an int

void require_at_most(std::string_view what, int value, int limit) {
  if (value > limit) {
    throw StartupError("config.json: {} is {}, but can be at most {}", what, value, limit);
  }
}

void require_text(const Config& config, std::string_view key, std::string_view supported) {
  if (const std::string text = config.text(key, supported); text != supported) {
    throw StartupError("config.json: {} \"{}\" is not supported in this family; {} is", key, text,
                       supported);
  }
}

int read_expert_count(const Config& config, std::string_view usual_key) {
  std::string_view key = usual_key;
  for (const std::string_view alias : {"num_local_experts", "num_experts", "n_routed_experts"}) {
    key = !config.has(key) && config.has(alias) ? alias : key;
  }
  require_at_most(key, config.size(key), RouteSpec::kMaxExperts);
  return config.size(key);
}

MoeSettings read_experts(const Config& config, std::string_view count_key,
                         std::string_view inner_key) {
  if (config.text("hidden_act", "") != "swish") {
    require_text(config, "hidden_act", "silu");
  }
  MoeSettings settings{
      .width = config.size("hidden_size"),
      .inner_width = config.size(inner_key),
      .route = {.experts = read_expert_count(config, count_key),
                .chosen = config.size("num_experts_per_tok")},
  };
  require_at_most(inner_key, settings.inner_width, kMaxInnerWidth);
  require_at_most("num_experts_per_tok", settings.route.chosen,
                  std::min(settings.route.experts, RouteSpec::kMaxSlots));
  return settings;
}

int most_shared_parts(const MoeSettings& settings) {
  return RouteSpec::kMaxSlots - settings.route.chosen;
}

void read_shared_width(const Config& config, std::string_view key, MoeSettings& settings) {
  settings.shared_width = config.size(key);
  require_at_most(key, settings.shared_width, most_shared_parts(settings) * settings.inner_width);
}

void read_groups(const Config& config, int leaders, RouteSpec& route) {
  route.groups = config.size("n_group", 1);
  route.chosen_groups = config.size("topk_group", 1);
  route.group_leaders = leaders;
  require_at_most("n_group", route.groups,
                  std::clamp(route.experts / leaders, 1, RouteSpec::kMaxGroups));
  if (route.experts % route.groups != 0) {
    throw StartupError("config.json: n_group ({}) does not divide the {} experts", route.groups,
                       route.experts);
  }
  require_at_most("topk_group", route.chosen_groups, route.groups);
  require_at_most("num_experts_per_tok", route.chosen,
                  route.experts / route.groups * route.chosen_groups);
}

MoeSettings read_deepseek_experts(const Config& config) {
  MoeSettings settings = read_experts(config, "n_routed_experts", "moe_intermediate_size");
  settings.route.scale = static_cast<float>(config.number("routed_scaling_factor", 1));
  const int shared = std::max(config.integer("n_shared_experts", 1), 0);
  require_at_most("n_shared_experts", shared, most_shared_parts(settings));
  settings.shared_width = shared * settings.inner_width;
  return settings;
}

}  // namespace

MoeSettings read_softmax_moe(const Config& config, std::string_view inner_key) {
  MoeSettings settings = read_experts(config, "num_local_experts", inner_key);
  settings.route.renormalize = true;
  return settings;
}

MoeSettings read_qwen_moe(const Config& config, bool has_shared_expert) {
  MoeSettings settings = read_experts(config, "num_experts", "moe_intermediate_size");
  settings.route.renormalize = config.flag("norm_topk_prob", false);
  if (has_shared_expert) {
    read_shared_width(config, "shared_expert_intermediate_size", settings);
    settings.route.shared_gate = true;
    settings.names.shared = "shared_expert";
  }
  return settings;
}

MoeSettings read_deepseek_v2_moe(const Config& config) {
  require_text(config, "scoring_func", "softmax");
  MoeSettings settings = read_deepseek_experts(config);
  if (config.text("topk_method", "") == "group_limited_greedy") {
    read_groups(config, 1, settings.route);
  } else {
    require_text(config, "topk_method", "greedy");
  }
  return settings;
}

MoeSettings read_deepseek_v3_moe(const Config& config) {
  require_text(config, "scoring_func", "sigmoid");
  MoeSettings settings = read_deepseek_experts(config);
  settings.route.score = RouteSpec::Score::kSigmoid;
  settings.route.renormalize = config.flag("norm_topk_prob", true);
  settings.correction_bias = true;
  read_groups(config, 2, settings.route);
  if (config.has("moe_shared_expert_intermediate_size")) {
    read_shared_width(config, "moe_shared_expert_intermediate_size", settings);
  }
  return settings;
}

bool is_sparse_qwen_layer(const Config& config, int layer) {
  return (layer + 1) % config.size("decoder_sparse_step", 1) == 0 &&
         std::ranges::count(config.numbers("mlp_only_layers"), layer) == 0;
}

}  // namespace sapwood
