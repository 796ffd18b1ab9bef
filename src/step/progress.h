// What a request has gained, as the scheduler reports it. Each request ends exactly once.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "step/plan.h"
#include "step/request.h"

namespace sapwood {

enum class FinishReason : uint8_t { kStop, kLength, kAbort };

// Of a prompt's cached tokens, those that were not on the device.
struct TierHits {
  int host_tokens = 0;
  int storage_tokens = 0;
  int peer_tokens = 0;  // came from a prefill server, and so do not count as cached
};

struct Progress {
  RequestId id;
  std::vector<TokenId> tokens;
  std::vector<TokenScore> output_scores;  // one for each of `tokens`, if wanted
  // All of them at once, in the first report: from position `prompt_start + 1` to the prompt's end.
  std::vector<TokenScore> prompt_scores;
  int cached_tokens = 0;  // of the prompt, when it was first admitted
  int retractions = 0;
  std::optional<FinishReason> finish;
  std::vector<float> states{};  // [tokens, width], if wanted
  int drafted_tokens = 0;       // that the step which made `tokens` verified
  TierHits tier_hits{};
};

}  // namespace sapwood
