// What a checkpoint says about generating: where a text ends, and how to sample by default.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/config.h"
#include "step/request.h"

namespace sapwood {

struct GenerationConfig {
  // Reads generation_config.json, if the folder has one, and the model's `config`.
  static GenerationConfig read(const std::filesystem::path& folder, const Config& config);

  std::vector<TokenId> eos_tokens;  // of both files
  Sampling sampling;
};

}  // namespace sapwood
