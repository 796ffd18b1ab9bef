// Turns one request's progress, in tokens, into chunks with text.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/requests/generation.h"
#include "grammar/stop_patterns.h"
#include "step/progress.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/stop_strings.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood {

// It looks at one token at a time, so the fold of its chunks does not depend on how the tokens
// were grouped: they end with the token that completed a stop.
class Transcriber {
 public:
  // With no tokenizer, the chunks have no text.
  Transcriber(const Generation& generation, const Tokenizer* tokenizer);

  // The chunk may finish although the progress does not. Nothing may follow a finished chunk.
  Chunk transcribe(Progress progress);

 private:
  // Both append to `text`.
  std::optional<Finish> push(TokenId token, std::string& text);
  void release_held_text(Finish& finish, std::string& text);

  // Stop patterns see what stop strings let through.
  std::string pass_patterns(std::string text);
  std::optional<Finish> finish_by_text() const;
  void add_states(std::span<const float> states, size_t tokens, Chunk& chunk) const;

  std::vector<TokenId> stop_tokens_;
  std::vector<TokenId> marker_tokens_;
  bool keep_stop_;
  std::optional<Detokenizer> detokenizer_;
  StopStrings stop_strings_;
  std::optional<StopPatterns> stop_patterns_;
  bool last_state_only_;
  bool has_output_ = false;
};

}  // namespace sapwood
