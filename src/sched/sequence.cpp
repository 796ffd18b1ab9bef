#include "sched/sequence.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <utility>

namespace sapwood {

Sequence::Sequence(Request submitted, int64_t arrival, int lookahead)
    : request(std::move(submitted)),
      tokens(std::move(request.prompt)),
      prompt_tokens(known_tokens()),
      arrival(arrival),
      lookahead(lookahead),
      prefix_space(PrefixKey::space_of(request, std::span(tokens).first(lookahead))) {
  std::sort(request.stop_tokens.begin(), request.stop_tokens.end());
  if (request.min_new_tokens > 0) {
    std::map<TokenId, float> biases;
    for (const auto& [token, bias] : request.biases) {
      biases[token] = bias;
    }
    for (const TokenId token : request.stop_tokens) {
      biases[token] = TokenBias::kBan;
    }
    for (const auto& [token, bias] : biases) {
      early_biases.push_back({token, bias});
    }
  }
}

int Sequence::next_scored_position() const {
  if (request.logprobs.prompt_start < 0 || output_tokens() > 0) {
    return std::numeric_limits<int>::max();
  }
  return request.logprobs.prompt_start + static_cast<int>(prompt_scores.size());
}

PrefixKey Sequence::key(int positions) const {
  return {prefix_space, tokens, request.content_spans, lookahead,
          std::min(positions, known_tokens() - lookahead)};
}

PrefixKey Sequence::reusable_key() const {
  return key(std::min(known_tokens() - 1, next_scored_position()));
}

const std::vector<TokenBias>& Sequence::next_biases(int samples_in_flight) const {
  const bool is_early = output_tokens() + samples_in_flight < request.min_new_tokens;
  return is_early ? early_biases : request.biases;
}

bool Sequence::ban_may_end_within(int samples) const {
  return output_tokens() < request.min_new_tokens &&
         output_tokens() + samples > request.min_new_tokens;
}

void Sequence::add_prompt_scores(std::vector<TokenScore> scores) {
  std::move(scores.begin(), scores.end(), std::back_inserter(prompt_scores));
}

Progress Sequence::add_samples(std::span<const TokenId> samples, RowResult& result) {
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
  result.output.resize(std::min(result.output.size(), progress.tokens.size()));
  progress.output_scores = std::move(result.output);
  result.states.resize(result.states.size() / samples.size() * progress.tokens.size());
  progress.states = std::move(result.states);
  progress.drafted_tokens = result.drafted_tokens;
  progress.prompt_scores = std::exchange(prompt_scores, {});
  return progress;
}

Progress Sequence::report() const {
  return {.id = request.id,
          .cached_tokens = cached_tokens,
          .retractions = retractions,
          .tier_hits = tier_hits};
}

}  // namespace sapwood
