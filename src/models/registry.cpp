#include "models/registry.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "models/families.h"

namespace sapwood {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  Blueprint (*read)(const Config&);
};

constexpr Family kFamilies[] = {
    {"deepseek_v2", "DeepseekV2ForCausalLM", families::deepseek_v2},
    {"deepseek_v3", "DeepseekV3ForCausalLM", families::deepseek_v3},
    {"deepseek_v32", "DeepseekV32ForCausalLM", families::deepseek_v32},
    {"gemma2", "Gemma2ForCausalLM", families::gemma2},
    {"gemma3_text", "Gemma3ForCausalLM", families::gemma3},
    {"glm4_moe", "Glm4MoeForCausalLM", families::glm4_moe},
    {"glm4_moe_lite", "Glm4MoeLiteForCausalLM", families::glm4_moe_lite},
    {"glm5_next", "Glm5NextForConditionalGeneration", families::glm5_next},
    {"glm5_next_text", "Glm5NextForConditionalGeneration", families::glm5_next},
    {"glm_moe_dsa", "GlmMoeDsaForCausalLM", families::glm_moe_dsa},
    {"gpt_oss", "GptOssForCausalLM", families::gpt_oss},
    {"idefics3", "Idefics3ForConditionalGeneration", families::idefics3},
    {"kimi_k2", "DeepseekV3ForCausalLM", families::deepseek_v3},
    {"llama", "LlamaForCausalLM", families::llama},
    {"ministral", "MinistralForCausalLM", families::mistral},
    {"mistral", "MistralForCausalLM", families::mistral},
    {"mixtral", "MixtralForCausalLM", families::mixtral},
    {"nemotron_h", "NemotronHForCausalLM", families::nemotron_h},
    {"phi3", "Phi3ForCausalLM", families::phi3},
    {"qwen2", "Qwen2ForCausalLM", families::qwen2},
    {"qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", families::qwen2_5_vl},
    {"qwen2_5_vl_text", "Qwen2_5_VLForConditionalGeneration", families::qwen2_5_vl},
    {"qwen2_moe", "Qwen2MoeForCausalLM", families::qwen2_moe},
    {"qwen2_vl", "Qwen2VLForConditionalGeneration", families::qwen2_vl},
    {"qwen2_vl_text", "Qwen2VLForConditionalGeneration", families::qwen2_vl},
    {"qwen3", "Qwen3ForCausalLM", families::qwen3},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", families::qwen3_5},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", families::qwen3_5_moe},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", families::qwen3_5_moe},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", families::qwen3_5},
    {"qwen3_moe", "Qwen3MoeForCausalLM", families::qwen3_moe},
    {"qwen3_next", "Qwen3NextForCausalLM", families::qwen3_next},
    {"qwen3_vl", "Qwen3VLForConditionalGeneration", families::qwen3_vl},
    {"qwen3_vl_text", "Qwen3VLForConditionalGeneration", families::qwen3_vl},
    {"smollm3", "SmolLM3ForCausalLM", families::smollm3},
};

// The model type picks the family, as in transformers. The architecture has to be known too, since
// a classifier has the model type of the language model that it was made from.
const Family& find_family(const std::string& model_type,
                          const std::vector<std::string>& architectures) {
  const Family* by_type = std::ranges::find(kFamilies, model_type, &Family::model_type);
  const Family* by_architecture = std::ranges::find_if(kFamilies, [&](const Family& family) {
    return std::ranges::count(architectures, family.architecture) > 0;
  });
  const Family* none = std::end(kFamilies);
  const Family* found = model_type.empty() ? by_architecture : by_type;
  if (found != none && (architectures.empty() || by_architecture != none)) {
    return *found;
  }

  std::vector<std::string> supported;
  for (const Family& family : kFamilies) {
    supported.push_back(format("{} ({})", family.architecture, family.model_type));
  }
  throw StartupError(
      "config.json: architectures [{}] with model_type \"{}\" is not supported; these are: {}",
      join(architectures, ", "), model_type, join(supported, ", "));
}

}  // namespace

ModelDescription describe_model(const Config& config) {
  std::vector<std::string> architectures = config.texts("architectures");
  const Family& family = find_family(config.text("model_type", ""), architectures);
  if (config.section("dual_chunk_attention_config").flag("sparse_attention_enabled", false)) {
    log_warning(
        "config.json: sparse_attention_enabled only approximates attention, which is exact here");
  }
  Blueprint blueprint = family.read(config);
  return {
      .model_type = std::string(family.model_type),
      .architectures = std::move(architectures),
      .vocabulary = blueprint.vocabulary,
      .context_tokens = blueprint.context_tokens,
      .extended_context_tokens = blueprint.extended_context_tokens,
      .build = std::move(blueprint.build),
      .quantization = config.json()["quantization_config"],
      .predictor = std::move(blueprint.predictor),
      .vision = std::move(blueprint.vision),
  };
}

}  // namespace sapwood
