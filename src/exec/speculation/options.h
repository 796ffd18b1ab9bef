// What an executor needs to know in order to speculate.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "format/cache_code.h"
#include "layers/draft_model.h"
#include "ops/speculation/round.h"

namespace sapwood {

struct SpeculationOptions {
  RoundShape largest;
  bool adapts = false;  // if not, every round is the largest that the batch leaves room for

  DraftFactory build;                         // none: drafts are looked up in the sequence itself
  std::string draft_name;                     // for messages
  Json config;                                // null if the draft has no files of its own
  std::shared_ptr<const Checkpoint> weights;  // null: the target's
  std::optional<CacheCode> cache_code;        // unset: as the target's
  int longest_match = 0;                      // of a look-up, in tokens
};

}  // namespace sapwood
