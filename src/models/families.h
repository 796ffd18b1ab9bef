// Every family is a function that reads a config into a blueprint. It reads all settings at once,
// so a bad one is reported before any weight is fetched.
#pragma once

#include "checkpoint/config.h"
#include "layers/model.h"

namespace sapwood {

struct Blueprint {
  int vocabulary = 0;
  int context_tokens = 0;
  ModelFactory build;
};

namespace families {

Blueprint gemma2(const Config& file);
Blueprint gemma3(const Config& file);
Blueprint llama(const Config& file);
Blueprint mistral(const Config& file);
Blueprint phi3(const Config& file);
Blueprint qwen2(const Config& file);
Blueprint qwen3(const Config& file);
Blueprint smollm3(const Config& file);
// clang-format off
#include "wiring/moe/family_declarations.inc"
#include "wiring/latent/family_declarations.inc"
#include "wiring/hybrid/family_declarations.inc"
// clang-format on

}  // namespace families
}  // namespace sapwood
