// What a user may choose about speculative decoding.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sapwood {

enum class DraftAlgorithm : uint8_t { kNone, kNgram, kStandalone, kEagle, kEagle3, kNextN };
enum class CacheType : uint8_t;

struct SpeculationChoices {
  DraftAlgorithm algorithm = DraftAlgorithm::kNone;
  std::string model_path;  // a folder or a hub id
  std::string revision;
  std::optional<int> steps;
  std::optional<int> top_k;
  std::optional<int> draft_tokens;
  CacheType cache_type{};  // auto: as the target's
  int longest_match = 18;
  std::optional<int> ngram_branches;
};

}  // namespace sapwood
