#include "sched/sequence.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

namespace sapwood {

Sequence::Sequence(Request submitted, int64_t arrival)
    : request(std::move(submitted)),
      tokens(std::move(request.prompt)),
      prompt_tokens(known_tokens()),
      arrival(arrival) {
  std::sort(request.stop_tokens.begin(), request.stop_tokens.end());
}

int Sequence::next_scored_position() const {
  if (request.logprobs.prompt_start < 0 || output_tokens() > 0) {
    return std::numeric_limits<int>::max();
  }
  return request.logprobs.prompt_start + static_cast<int>(prompt_scores.size());
}

std::span<const TokenId> Sequence::reusable_tokens() const {
  return std::span(tokens).first(std::min(known_tokens() - 1, next_scored_position()));
}

void Sequence::add_prompt_scores(std::vector<TokenScore> scores) {
  std::move(scores.begin(), scores.end(), std::back_inserter(prompt_scores));
}

Progress Sequence::add_samples(std::span<const TokenId> samples, std::vector<TokenScore> scores) {
  Progress progress = report();
  const int before = known_tokens();
  const std::vector<TokenId>& stops = request.stop_tokens;
  for (const TokenId token : samples) {
    if (progress.finish || output_tokens() == request.max_new_tokens) {
      break;
    }
    tokens.push_back(token);
    if (std::binary_search(stops.begin(), stops.end(), token)) {
      progress.finish = FinishReason::kStop;
    }
  }
  if (!progress.finish && output_tokens() == request.max_new_tokens) {
    progress.finish = FinishReason::kLength;
  }
  progress.tokens.assign(tokens.begin() + before, tokens.end());
  scores.resize(std::min(scores.size(), progress.tokens.size()));
  progress.output_scores = std::move(scores);
  progress.prompt_scores = std::exchange(prompt_scores, {});
  return progress;
}

Progress Sequence::report() const {
  return {.id = request.id, .cached_tokens = cached_tokens, .retractions = retractions};
}

}  // namespace sapwood
