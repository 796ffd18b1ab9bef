#include "engine/requests/transcriber.h"

#include <algorithm>
#include <span>
#include <utility>

namespace sapwood {

Transcriber::Transcriber(const Generation& generation, const Tokenizer* tokenizer)
    : stop_tokens_(generation.request.stop_tokens),
      marker_tokens_(generation.marker_tokens),
      keep_stop_(generation.keep_stop),
      stop_strings_(generation.stop_strings, generation.keep_stop),
      last_state_only_(generation.last_state_only) {
  if (!generation.compiled_stop_patterns.empty()) {
    stop_patterns_.emplace(generation.compiled_stop_patterns, generation.keep_stop);
  }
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
  chunk.tier_hits = progress.tier_hits;
  const size_t sampled = chunk.tokens.size();
  size_t kept = 0;
  while (kept < chunk.tokens.size() && !chunk.finish) {
    chunk.finish = push(chunk.tokens[kept++], chunk.text);
  }
  chunk.tokens.resize(kept);
  chunk.output_scores.resize(std::min(kept, chunk.output_scores.size()));
  if (kept > 0 && std::exchange(has_output_, true)) {
    chunk.acceptance = {1, progress.drafted_tokens, std::ssize(chunk.tokens) - 1};
  }

  if (!chunk.finish && progress.finish) {
    chunk.finish = Finish{.reason = *progress.finish};
  }
  if (chunk.finish) {
    release_held_text(*chunk.finish, chunk.text);
  }
  if (!progress.states.empty()) {
    add_states(progress.states, sampled, chunk);
  }
  return chunk;
}

std::optional<Finish> Transcriber::push(TokenId token, std::string& text) {
  const bool is_stop = std::ranges::find(stop_tokens_, token) != stop_tokens_.end();
  if (detokenizer_ && (!is_stop || keep_stop_)) {
    const bool is_marker = std::ranges::count(marker_tokens_, token) > 0;
    text += pass_patterns(stop_strings_.push(detokenizer_->push(token, is_marker)));
    if (std::optional<Finish> finish = finish_by_text()) {
      return finish;
    }
  }
  return is_stop ? std::optional(Finish{.stop_token = token}) : std::nullopt;
}

void Transcriber::release_held_text(Finish& finish, std::string& text) {
  if (!detokenizer_) {
    return;
  }
  if (!finish.stop_string) {
    text += pass_patterns(stop_strings_.push(detokenizer_->finish()));
    text += pass_patterns(stop_strings_.finish());
    finish = finish_by_text().value_or(finish);
  }
  if (stop_patterns_) {
    text += stop_patterns_->finish();
  }
}

std::string Transcriber::pass_patterns(std::string text) {
  return stop_patterns_ ? stop_patterns_->push(text) : std::move(text);
}

std::optional<Finish> Transcriber::finish_by_text() const {
  if (stop_patterns_ && stop_patterns_->match()) {
    return Finish{.stop_string = stop_patterns_->match()};
  }
  if (stop_strings_.match()) {
    return Finish{.stop_string = stop_strings_.match()};
  }
  if (stop_patterns_ && stop_patterns_->gave_up()) {
    return Finish{.reason = FinishReason::kAbort};
  }
  return std::nullopt;
}

// `states` are those of `tokens` tokens, of which the chunk may have kept fewer.
void Transcriber::add_states(std::span<const float> states, size_t tokens, Chunk& chunk) const {
  const size_t width = states.size() / tokens;
  for (size_t token = 0; token < chunk.tokens.size(); ++token) {
    if (!last_state_only_ || (chunk.finish && token + 1 == chunk.tokens.size())) {
      const std::span state = states.subspan(token * width, width);
      chunk.states.emplace_back(state.begin(), state.end());
    }
  }
}

}  // namespace sapwood
