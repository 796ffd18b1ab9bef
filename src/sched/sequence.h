// A request from submission to its end. It holds all that must survive a retraction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "sched/prefix_tree.h"
#include "step/progress.h"
#include "step/request.h"

namespace sapwood {

struct Sequence {
  Sequence(Request submitted, int64_t arrival);

  int known_tokens() const { return static_cast<int>(tokens.size()); }
  int output_tokens() const { return known_tokens() - prompt_tokens; }

  // A request for no tokens still samples one and drops it, so that every prompt ends the same way.
  int remaining_samples() const { return std::max(request.max_new_tokens, 1) - output_tokens(); }

  // The first position whose prediction is wanted and not yet known; past the prompt if none is.
  int next_scored_position() const;

  // What a cache hit may cover: it leaves a token to feed, and skips no wanted prediction.
  std::span<const TokenId> reusable_tokens() const;

  // For the sample that comes after `samples_in_flight` others. No token is there twice.
  const std::vector<TokenBias>& next_biases(int samples_in_flight) const;
  // Whether what a sample may be depends on the samples before it, other than through the model.
  bool has_changing_adjustments() const;

  void add_prompt_scores(std::vector<TokenScore> scores);

  // Appends sampled tokens as far as a stop token or the limit, and reports them.
  Progress add_samples(std::span<const TokenId> samples, RowResult& result);

  // A report with no tokens.
  Progress report() const;

  Request request;              // its prompt has moved to `tokens`, and its stop tokens are sorted
  std::vector<TokenId> tokens;  // the prompt, then the confirmed output
  int prompt_tokens;
  int64_t arrival;
  std::vector<TokenBias> early_biases;  // the request's, and bans on its stop tokens

  std::vector<TokenScore> prompt_scores;  // until the first report takes them
  int cached_tokens = 0;
  int retractions = 0;

  SlotId slot;        // valid while it runs
  PrefixPath path;    // while it waits
  int overtaken = 0;  // by later arrivals, while it waits
};

}  // namespace sapwood
