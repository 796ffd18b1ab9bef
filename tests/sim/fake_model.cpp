#include "sim/fake_model.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace sapwood::sim {
namespace {

std::vector<TokenBias> biases_at(const Request& request, int output_tokens) {
  std::vector<TokenBias> biases = request.biases;
  if (output_tokens < request.min_new_tokens) {
    for (const TokenId stop : request.stop_tokens) {
      std::erase_if(biases, [&](const TokenBias& bias) { return bias.token == stop; });
      biases.push_back({stop, TokenBias::kBan});
    }
  }
  return biases;
}

}  // namespace

Stamp extend(Stamp prefix, TokenId token) {
  return random_bits(prefix, token);
}

Stamp tally(TokenId token, bool in_prompt) {
  return random_bits(in_prompt ? 1 : 2, token);
}

TokenId sample(Stamp prefix, const Sampling& sampling, Stamp tallies,
               std::span<const TokenBias> biases) {
  Stamp adjustments = sampling.penalties.any() ? tallies : 0;
  for (const auto& [token, bias] : biases) {
    adjustments += random_bits(bias == TokenBias::kBan ? 3 : 4, token);
  }
  return static_cast<TokenId>(mix_bits(prefix ^ sampling.seed ^ adjustments) % kVocabulary);
}

TokenScore score(Stamp prefix, TokenId token, int top_count, std::span<const TokenId> watched) {
  return {.token = token,
          .logprob = -static_cast<float>(extend(prefix, token) % 1000003),
          .top = std::vector<Candidate>(top_count),
          .watched = {watched.begin(), watched.end()}};
}

Progress solo_run(const Request& request) {
  const LogprobsWanted& wanted = request.logprobs;
  Progress whole{.id = request.id, .finish = FinishReason::kLength};
  Stamp prefix = 0;
  Stamp tallies = 0;
  for (int position = 0; position < std::ssize(request.prompt); ++position) {
    if (wanted.prompt_start >= 0 && position > wanted.prompt_start) {
      whole.prompt_scores.push_back(
          score(prefix, request.prompt[position], wanted.top_count, wanted.watched));
    }
    prefix = extend(prefix, request.prompt[position]);
    tallies += tally(request.prompt[position], true);
  }
  while (std::ssize(whole.tokens) < request.max_new_tokens && whole.finish != FinishReason::kStop) {
    const TokenId token = sample(prefix, request.sampling, tallies,
                                 biases_at(request, static_cast<int>(whole.tokens.size())));
    tallies += tally(token, false);
    whole.tokens.push_back(token);
    if (wanted.output) {
      whole.output_scores.push_back(score(prefix, token, wanted.top_count, wanted.watched));
    }
    if (std::count(request.stop_tokens.begin(), request.stop_tokens.end(), token) > 0) {
      whole.finish = FinishReason::kStop;
    }
    prefix = extend(prefix, token);
  }
  return whole;
}

}  // namespace sapwood::sim
