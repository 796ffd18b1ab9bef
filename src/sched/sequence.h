// A request from submission to its end. It holds all that must survive a retraction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "sched/prefix_tree.h"
#include "step/progress.h"
#include "step/request.h"
#include "step/room.h"

namespace sapwood {

// How far a waiting sequence has got with its prefix in storage or at a prefill server.
struct Prefetch {
  enum class Stage : uint8_t { kUnasked, kLookingUp, kReceiving, kAnswered };

  Stage stage = Stage::kUnasked;
  double deadline_seconds = 0;
  int tokens = 0;  // that it may bring to the host
};

struct Sequence {
  Sequence(Request submitted, int64_t arrival, int lookahead = 0);

  int known_tokens() const { return static_cast<int>(tokens.size()); }
  int output_tokens() const { return known_tokens() - prompt_tokens; }
  int offered_tokens() const { return handoff == Handoff::kPrefill ? prompt_tokens : 0; }

  // A request for no tokens still samples one and drops it, so that every prompt ends the same way.
  int remaining_samples() const { return std::max(request.max_new_tokens, 1) - output_tokens(); }

  // The first position whose prediction is wanted and not yet known; past the prompt if none is.
  int next_scored_position() const;

  // Of the first `positions`, or of as many as the known tokens identify.
  PrefixKey key(int positions) const;
  // What a cache hit may cover: it leaves a token to feed, and skips no wanted prediction.
  PrefixKey reusable_key() const;

  // For the sample that comes after `samples_in_flight` others. No token is there twice.
  const std::vector<TokenBias>& next_biases(int samples_in_flight) const;
  // Whether the ban on stop tokens may end within the next `samples`.
  bool ban_may_end_within(int samples) const;

  void add_prompt_scores(std::vector<TokenScore> scores);

  // Appends sampled tokens as far as a stop token or the limit, and reports them.
  Progress add_samples(std::span<const TokenId> samples, RowResult& result);

  // A report with no tokens.
  Progress report() const;

  Request request;              // its prompt has moved to `tokens`, and its stop tokens are sorted
  std::vector<TokenId> tokens;  // the prompt, then the confirmed output
  int prompt_tokens;
  int64_t arrival;
  int lookahead;
  std::string prefix_space;
  std::vector<TokenBias> early_biases;  // the request's, and bans on its stop tokens

  std::vector<TokenScore> prompt_scores;  // until the first report takes them
  int cached_tokens = 0;
  TierHits tier_hits;
  int retractions = 0;

  SlotId slot;      // valid while it runs
  PrefixPath path;  // while it waits
  Prefetch prefetch;
  Handoff handoff = Handoff::kNone;
  int offered_pages = 0;
  int overtaken = 0;  // by later arrivals, while it waits
};

}  // namespace sapwood
