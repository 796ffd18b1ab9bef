// Every family is a function that reads a config into a blueprint. It reads all settings at once,
// so a bad one is reported before any weight is fetched.
#pragma once

#include "checkpoint/config.h"
#include "layers/draft_model.h"
#include "layers/model.h"

namespace sapwood {

struct VisionSettings;

struct Blueprint {
  int vocabulary = 0;
  int context_tokens = 0;
  ModelFactory build;
  DraftFactory predictor{};  // if the family's checkpoints may have one for multi-token prediction
  int extended_context_tokens = 0;
  std::shared_ptr<const VisionSettings> vision{};  // null if it sees no images
};

namespace families {

Blueprint deepseek_v2(const Config& file);
Blueprint deepseek_v3(const Config& file);
Blueprint deepseek_v32(const Config& file);
Blueprint gemma2(const Config& file);
Blueprint gemma3(const Config& file);
Blueprint glm4_moe(const Config& file);
Blueprint glm4_moe_lite(const Config& file);
Blueprint glm5_next(const Config& file);
Blueprint glm_moe_dsa(const Config& file);
Blueprint gpt_oss(const Config& file);
Blueprint idefics3(const Config& file);
Blueprint llama(const Config& file);
Blueprint mistral(const Config& file);
Blueprint mixtral(const Config& file);
Blueprint nemotron_h(const Config& file);
Blueprint phi3(const Config& file);
Blueprint qwen2(const Config& file);
Blueprint qwen2_5_vl(const Config& file);
Blueprint qwen2_moe(const Config& file);
Blueprint qwen2_vl(const Config& file);
Blueprint qwen3(const Config& file);
Blueprint qwen3_5(const Config& file);
Blueprint qwen3_5_moe(const Config& file);
Blueprint qwen3_moe(const Config& file);
Blueprint qwen3_next(const Config& file);
Blueprint qwen3_vl(const Config& file);
Blueprint smollm3(const Config& file);

}  // namespace families
}  // namespace sapwood
