// The arithmetic of penalties and masks, shared by every back end.
#pragma once

#include <cstdint>

#include "ops/batch.h"

namespace sapwood {

// A tally's top bit says that the token is in the prompt. The rest counts it in the output.
inline constexpr Tally kInPrompt = 0x8000;
inline constexpr Tally kMostCounted = 0x7fff;

constexpr Tally count_once_more(Tally tally) {
  return (tally & kMostCounted) == kMostCounted ? tally : tally + 1;
}

constexpr Tally count_lineage(const Adjustments& adjustments, int row, TokenId token, Tally tally) {
  const TokenId* lineage = adjustments.lineages + row * adjustments.lineage_tokens;
  for (int index = 0; index < adjustments.lineage_tokens; ++index) {
    tally = lineage[index] == token ? count_once_more(tally) : tally;
  }
  return tally;
}

constexpr float penalize(float logit, Tally tally, const Penalties& penalties) {
  if (tally == 0) {
    return logit;
  }
  const float scaled = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
  const auto count = static_cast<float>(tally & kMostCounted);
  return count > 0 ? scaled - (count * penalties.frequency + penalties.presence) : scaled;
}

constexpr bool mask_allows(const uint32_t* mask, TokenId token) {
  return (mask[token / 32] >> (token % 32) & 1) != 0;
}

}  // namespace sapwood
