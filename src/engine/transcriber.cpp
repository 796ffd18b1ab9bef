#include "engine/transcriber.h"

#include <algorithm>
#include <span>
#include <utility>

namespace sapwood {

Transcriber::Transcriber(const Generation& generation, const Tokenizer* tokenizer)
    : stop_tokens_(generation.request.stop_tokens),
      marker_tokens_(generation.marker_tokens),
      keep_stop_(generation.keep_stop),
      stop_strings_(generation.stop_strings, generation.keep_stop) {
  if (tokenizer != nullptr) {
    const std::span<const TokenId> prompt = generation.request.prompt;
    detokenizer_.emplace(*tokenizer, generation.continues_prompt ? prompt : prompt.first(0),
                         generation.skip_special_tokens);
  }
}

Chunk Transcriber::transcribe(Progress progress) {
  Chunk chunk{.tokens = std::move(progress.tokens),
              .output_scores = std::move(progress.output_scores),
              .prompt_scores = std::move(progress.prompt_scores),
              .cached_tokens = progress.cached_tokens,
              .retractions = progress.retractions};
  size_t kept = 0;
  while (kept < chunk.tokens.size() && !chunk.finish) {
    chunk.finish = push(chunk.tokens[kept++], chunk.text);
  }
  chunk.tokens.resize(kept);
  chunk.output_scores.resize(std::min(kept, chunk.output_scores.size()));

  if (!chunk.finish && progress.finish) {
    chunk.finish = Finish{.reason = *progress.finish};
  }
  if (chunk.finish && !chunk.finish->stop_string) {
    release_held_text(*chunk.finish, chunk.text);
  }
  return chunk;
}

std::optional<Finish> Transcriber::push(TokenId token, std::string& text) {
  const bool is_stop = std::ranges::find(stop_tokens_, token) != stop_tokens_.end();
  if (detokenizer_ && (!is_stop || keep_stop_)) {
    const bool is_marker = std::ranges::count(marker_tokens_, token) > 0;
    text += stop_strings_.push(detokenizer_->push(token, is_marker));
    if (stop_strings_.match()) {
      return Finish{.stop_string = stop_strings_.match()};
    }
  }
  return is_stop ? std::optional(Finish{.stop_token = token}) : std::nullopt;
}

void Transcriber::release_held_text(Finish& finish, std::string& text) {
  if (!detokenizer_) {
    return;
  }
  text += stop_strings_.push(detokenizer_->finish());
  text += stop_strings_.finish();
  if (stop_strings_.match()) {
    finish = {.stop_string = stop_strings_.match()};
  }
}

}  // namespace sapwood
