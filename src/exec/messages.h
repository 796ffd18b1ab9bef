// The one upload that starts a step and the one download that ends it. Each is laid out by the same
// code in staging memory and on the device, with no room to spare, so a small step moves few bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "exec/micro_batches.h"
#include "layers/arena.h"
#include "ops/batch.h"
#include "ops/speculation/round.h"

namespace sapwood {

struct StepSizes {
  BatchShape shape;
  int bindings = 0;
  int scored_tokens = 0;  // of prompts
  // The run of samples that spans all whose logprobs are wanted.
  int first_scored_sample = 0;
  int scored_samples = 0;
  int top_count = 0;         // the most that any row wants
  int watched_count = 0;     // likewise
  int state_width = 0;       // 0: no row wants its hidden state
  bool is_adjusted = false;  // some row is, so sampling is left to the Adjuster
  RoundShape round{};        // each sampled row has `width` rows of logits, and as many samples
  std::vector<MicroBatch> micro_batches{};  // none unless a pipeline cuts the step, or its round

  int64_t pieces() const { return micro_batches.empty() ? 0 : shape.rows + micro_batches.size(); }
  int fed_tokens() const { return shape.tokens + (micro_batches.empty() ? 0 : 1); }  // for padding
  int samples() const { return shape.sampled_rows * round.width; }
  int64_t candidates(int scores) const { return int64_t{scores} * (1 + top_count); }
  // Scores of samples come first, then those of prompts.
  int64_t watched(int scores) const { return int64_t{scores} * watched_count; }
  int64_t all_watched() const { return watched(scored_samples + scored_tokens); }
};

// A graph holds these addresses. Its step scores no prompt and it reads no watched token, so those
// that it uses depend on the shape alone.
struct Upload {
  Upload(Arena arena, const StepSizes& sizes)
      : binding_count(arena.allocate<int32_t>(1)),
        rows(arena.allocate<BatchRow>(sizes.shape.rows)),
        pieces(arena.allocate<BatchRow>(sizes.pieces())),
        sampled(arena.allocate<SampledRow>(sizes.shape.sampled_rows)),
        fed_tokens(arena.allocate<TokenId>(sizes.fed_tokens())),
        next_tokens(arena.allocate<TokenId>(sizes.shape.rows)),
        scored_rows(arena.allocate<int32_t>(sizes.scored_tokens)),
        scored_targets(arena.allocate<TokenId>(sizes.scored_tokens)),
        bindings(arena.allocate<PageBinding>(sizes.bindings)),
        watched(arena.allocate<TokenId>(sizes.all_watched())),
        bytes(arena.used_bytes()) {}

  int32_t* binding_count;
  BatchRow* rows;
  BatchRow* pieces;  // the rows of the micro-batches
  SampledRow* sampled;
  TokenId* fed_tokens;
  TokenId* next_tokens;     // after each row's last; -1 if it samples
  int32_t* scored_rows;     // of activations
  TokenId* scored_targets;  // the prompt token that each of those predicts
  PageBinding* bindings;
  TokenId* watched;
  int64_t bytes;
};

// Each score is its token's candidate, then the top ones.
struct Download {
  Download(Arena arena, const StepSizes& sizes)
      : tokens(arena.allocate<TokenId>(sizes.samples())),
        paths(arena.allocate<int32_t>(sizes.round.depth > 0 ? sizes.samples() : 0)),
        states(arena.allocate(DType::kF32, sizes.samples(), sizes.state_width)),
        sample_scores(arena.allocate<Candidate>(sizes.candidates(sizes.scored_samples))),
        prompt_scores(arena.allocate<Candidate>(sizes.candidates(sizes.scored_tokens))),
        watched(arena.allocate<float>(sizes.all_watched())),
        bytes(arena.used_bytes()) {}

  TokenId* tokens;
  int32_t* paths;  // of a round: which of each row's samples count, then -1
  Tensor states;
  Candidate* sample_scores;
  Candidate* prompt_scores;
  float* watched;
  int64_t bytes;
};

}  // namespace sapwood
