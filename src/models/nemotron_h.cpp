// Nemotron-H and Nemotron 3: each block is one sublayer, which is Mamba-2, attention with no
// rotation, or a squared-ReLU network, dense or of experts.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "layers/latent_moe.h"
#include "models/hybrid.h"

namespace sapwood {
namespace {

constexpr Activation kSquaredRelu = {.kind = Activation::Kind::kRelu2};
constexpr double kLongestTime = 1e30;

using MixerSettings =
    std::variant<RecurrentSettings, AttentionSettings, MlpSettings, MoeSettings, LatentMoeSettings>;

struct NemotronSettings {
  NormSettings norm;
  std::vector<MixerSettings> mixers;
};

class NemotronBlock final : public Block {
 public:
  NemotronBlock(const Builder& builder, const NemotronSettings& settings, int layer)
      : norm_(load_norm(builder.at("norm"), settings.norm)),
        mixer_(std::visit([&](const auto& mixer) { return load(builder.at("mixer"), mixer); },
                          settings.mixers[layer])) {}

  void forward(Step& step, Residual& stream) const override {
    std::visit([&](const auto& mixer) { stream.add(mixer(step, stream.normed(norm_))); }, mixer_);
  }

 private:
  using Sublayer = std::variant<Recurrent, Attention, Mlp, Moe, LatentMoe>;

  static Sublayer load(const Builder& builder, const RecurrentSettings& settings) {
    return Recurrent(builder, settings);
  }
  static Sublayer load(const Builder& builder, const AttentionSettings& settings) {
    return Attention(builder, settings);
  }
  static Sublayer load(const Builder& builder, const MlpSettings& settings) {
    return Mlp(builder, settings);
  }
  static Sublayer load(const Builder& builder, const MoeSettings& settings) {
    return Moe(builder, settings);
  }
  static Sublayer load(const Builder& builder, const LatentMoeSettings& settings) {
    return LatentMoe(builder, settings);
  }

  Norm norm_;
  Sublayer mixer_;
};

// One letter for each layer. An override of `num_hidden_layers` cuts it short.
std::string read_pattern(const Config& config) {
  std::string pattern;
  const std::string_view key = config.has("layer_types") ? "layer_types" : "layers_block_type";
  for (const std::string& type :
       read_layer_list(config, key, 1,
                       {kLinearAttention, "mamba", kFullAttention, "attention", "moe", "mlp"})) {
    const bool recurs = type == kLinearAttention || type == "mamba";
    pattern += recurs ? 'M' : type == "moe" ? 'E' : type == "mlp" ? '-' : '*';
  }
  if (pattern.empty()) {
    pattern = config.text("hybrid_override_pattern");
  }
  if (pattern.empty() || pattern.find_first_not_of("ME*-") != std::string::npos) {
    throw StartupError("config.json: hybrid_override_pattern \"{}\" must be made of M, E, * and -",
                       pattern);
  }
  return pattern.substr(0, config.size("num_hidden_layers", pattern.size()));
}

void read_time_limits(const Config& config, std::string_view key, RecurrenceSpec& spec) {
  if (!config.has(key)) {
    return;
  }
  // transformers writes infinity as an object.
  Json stored = config.json()[key];
  const Json infinity = Json::object({{"__float__", "Infinity"}});
  if (stored.is_array() && !stored.as_array().empty() && stored.as_array().back() == infinity) {
    stored.as_array().back() = kLongestTime;
  }
  const std::vector<double> limits = with_values(config, {{std::string(key), stored}}).numbers(key);
  if (limits.size() != 2 || limits[0] < 0 || limits[0] > limits[1]) {
    throw StartupError("config.json: {} must be two rising numbers from 0 on", key);
  }
  spec.least_time = static_cast<float>(std::min(limits[0], kLongestTime));
  spec.most_time = static_cast<float>(std::min(limits[1], kLongestTime));
}

RecurrentSettings read_mamba(const Config& config, const NormSettings& norm) {
  const auto either = [&](std::string_view older, std::string_view usual) {
    return config.has(older) ? older : usual;
  };
  RecurrentSettings settings = read_recurrent(config, RecurrenceRule::kMamba2,
                                              {.key_heads = either("mamba_n_groups", "n_groups"),
                                               .value_heads = "mamba_num_heads",
                                               .key_size = "ssm_state_size",
                                               .value_size = "mamba_head_dim",
                                               .taps = either("mamba_d_conv", "conv_kernel"),
                                               .activation = "mamba_hidden_act"},
                                              norm);
  settings.filter_bias = config.flag(either("mamba_conv_bias", "use_conv_bias"), true);
  settings.projection_bias = config.flag("use_bias", false);

  read_time_limits(config, either("mamba_dt_limit", "time_step_limit"), settings.spec);
  return settings;
}

MixerSettings read_experts(const Config& config, MlpSettings shared) {
  MoeSettings settings = read_deepseek_v3_moe(config);
  settings.activation = kSquaredRelu;
  const int latent_width =
      config.has("moe_latent_size") ? bounded_size(config, "moe_latent_size", kMaxWidth) : 0;
  if (latent_width == 0 && !shared.bias) {
    return settings;
  }
  shared.inner_width = std::exchange(settings.shared_width, 0);
  return LatentMoeSettings{std::move(settings), std::move(shared), latent_width};
}

}  // namespace

Blueprint families::nemotron_h(const Config& file) {
  const std::string pattern = read_pattern(file);
  const Config config = with_defaults(file, {{"head_dim", 128},
                                             {"num_key_value_heads", 8},
                                             {"intermediate_size", 21504},
                                             {"max_position_embeddings", 4096},
                                             {"n_groups", 8},
                                             {"mamba_num_heads", 128},
                                             {"mamba_head_dim", 64},
                                             {"ssm_state_size", 128},
                                             {"conv_kernel", 4},
                                             {"moe_shared_expert_intermediate_size", 7688}});
  if (const std::string name = config.text("mlp_hidden_act", "relu2"); name != "relu2") {
    throw StartupError("config.json: mlp_hidden_act \"{}\" is not supported; relu2 is", name);
  }
  DenseSettings dense = read_dense_settings(
      with_values(config, {{"num_hidden_layers", static_cast<int>(pattern.size())},
                           {"rms_norm_eps", config.number("layer_norm_epsilon", 1e-5)},
                           {"attention_bias", false},
                           {"mlp_bias", false},
                           {"layer_types", Json()}}),
      {.allows_partial_rotary = true});
  dense.decoder.names = {{"backbone", "model"}, "embeddings", "norm_f"};
  dense.attention[0].rope.reset();
  dense.mlp.activation = kSquaredRelu;
  dense.mlp.bias = config.flag("mlp_bias", false);

  NemotronSettings settings{dense.decoder.norm};
  for (const char letter : pattern) {
    settings.mixers.push_back(letter == 'M'   ? MixerSettings(read_mamba(config, settings.norm))
                              : letter == 'E' ? read_experts(config, dense.mlp)
                              : letter == '*' ? MixerSettings(dense.attention[0])
                                              : MixerSettings(dense.mlp));
  }
  return hybrid_blueprint<NemotronBlock>(settings, dense.decoder, dense.context_tokens);
}

}  // namespace sapwood
