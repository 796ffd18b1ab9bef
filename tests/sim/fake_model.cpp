#include "sim/fake_model.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace sapwood::sim {

Stamp extend(Stamp prefix, TokenId token) {
  return random_bits(prefix, token);
}

TokenId sample(Stamp prefix, const Sampling& sampling) {
  return static_cast<TokenId>(mix_bits(prefix ^ sampling.seed) % kVocabulary);
}

TokenScore score(Stamp prefix, TokenId token, int top_count) {
  return {.token = token,
          .logprob = -static_cast<float>(extend(prefix, token) % 1000003),
          .top = std::vector<Candidate>(top_count)};
}

Progress solo_run(const Request& request) {
  const LogprobsWanted& wanted = request.logprobs;
  Progress whole{.id = request.id, .finish = FinishReason::kLength};
  Stamp prefix = 0;
  for (int position = 0; position < std::ssize(request.prompt); ++position) {
    if (wanted.prompt_start >= 0 && position > wanted.prompt_start) {
      whole.prompt_scores.push_back(score(prefix, request.prompt[position], wanted.top_count));
    }
    prefix = extend(prefix, request.prompt[position]);
  }
  while (std::ssize(whole.tokens) < request.max_new_tokens && whole.finish != FinishReason::kStop) {
    const TokenId token = sample(prefix, request.sampling);
    whole.tokens.push_back(token);
    if (wanted.output) {
      whole.output_scores.push_back(score(prefix, token, wanted.top_count));
    }
    if (std::count(request.stop_tokens.begin(), request.stop_tokens.end(), token) > 0) {
      whole.finish = FinishReason::kStop;
    }
    prefix = extend(prefix, token);
  }
  return whole;
}

}  // namespace sapwood::sim
