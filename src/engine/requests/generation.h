// What every API asks of the engine, and the one stream of chunks that answers it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/requests/acceptance.h"
#include "grammar/constraint.h"
#include "step/picture.h"
#include "step/progress.h"
#include "step/request.h"
#include "step/room.h"

namespace sapwood {

struct Adapter;
struct Grammar;
class StopPattern;

struct Generation {
  // The engine sets the id, adds the model's EOS tokens, and clamps `max_new_tokens` to what fits.
  Request request;
  bool has_seed = false;  // if not, the engine draws one
  bool ignore_eos = false;
  std::vector<std::string> stop_strings;
  bool keep_stop = false;  // leave the stop string or stop token in the text
  bool skip_special_tokens = true;
  std::vector<TokenId> marker_tokens{};  // special tokens that a parser needs, so never skipped
  bool continues_prompt = true;          // false for a chat reply, whose text starts afresh
  Constraint constraint{};
  std::vector<std::string> stop_patterns{};  // regular expressions that end the text
  bool last_state_only = false;              // of those that the request wants
  std::vector<uint8_t> token_types{};        // of the prompt, for an encoder; empty: all 0
  PromptPictures pictures{};   // the engine derives the request's content spans from them
  std::optional<Room> room{};  // only on a server of a disaggregated pair
  int replica = -1;            // if not negative, which of several takes it

  std::shared_ptr<const Adapter> adapter{};  // the request must have its identity

  // Engine::compile makes these from the text of `constraint` and `stop_patterns`, and drops that.
  std::shared_ptr<const Grammar> grammar{};
  std::vector<std::shared_ptr<const StopPattern>> compiled_stop_patterns{};
};

struct Finish {
  FinishReason reason = FinishReason::kStop;
  std::optional<TokenId> stop_token;
  std::optional<std::string> stop_string;  // or stop pattern
  std::string failure{};  // if not empty, the server could not go on, and its client gets an error
};

// What a generation has gained since its last chunk. A reply that is not streamed is the fold of
// the chunks, so the two cannot disagree.
struct Chunk {
  std::vector<TokenId> tokens;
  std::string text;                       // valid UTF-8; empty if there is no tokenizer
  std::vector<TokenScore> output_scores;  // as in Progress
  std::vector<TokenScore> prompt_scores;
  int cached_tokens = 0;
  int retractions = 0;
  std::optional<Finish> finish;  // in the last chunk, which always comes
  // The hidden state that each token came from, if wanted.
  std::vector<std::vector<float>> states{};
  float queue_seconds = 0;  // from the submission to its first step
  int replica = 0;
  TierHits tier_hits{};
  Acceptance acceptance{};
  std::string weight_version{};  // when it was made

  void append(Chunk later);
};

// Called on the engine's thread, so it must only hand the chunk on.
using ChunkSink = std::function<void(Chunk)>;

}  // namespace sapwood
