#include "engine/setup/generation_config.h"

#include <algorithm>

#include "base/text_file.h"
#include "engine/requests/validation.h"

namespace sapwood {
namespace {

constexpr const char* kFileName = "generation_config.json";

Sampling read_sampling(const Config& file) {
  const Sampling sampling{
      .temperature = static_cast<float>(file.number("temperature", 1)),
      .top_k = std::max(file.integer("top_k", 0), 0),
      .top_p = static_cast<float>(file.number("top_p", 1)),
      .min_p = static_cast<float>(file.number("min_p", 0)),
      .penalties = {.repetition = static_cast<float>(file.number("repetition_penalty", 1))},
  };
  if (const Status status = check_sampling(sampling); !status) {
    throw StartupError("{}: {}", kFileName, status.error().message);
  }
  return sampling;
}

}  // namespace

GenerationConfig GenerationConfig::read(const std::filesystem::path& folder, const Config& config) {
  GenerationConfig result{.eos_tokens = config.token_ids("eos_token_id")};
  if (std::filesystem::exists(folder / kFileName)) {
    const Config file(read_json_file(folder / kFileName), kFileName);
    const std::vector<TokenId> more = file.token_ids("eos_token_id");
    result.eos_tokens.insert(result.eos_tokens.end(), more.begin(), more.end());
    result.sampling = read_sampling(file);
  }
  return result;
}

}  // namespace sapwood
