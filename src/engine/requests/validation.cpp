#include "engine/requests/validation.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sapwood {
namespace {

// Below this, dividing logits by the temperature could overflow, and draws are greedy anyway.
constexpr float kLeastTemperature = 1e-5F;

Error blame(const char* param, Error error) {
  error.param = param;
  return error;
}

Status check_tokens(const char* param, std::span<const TokenId> tokens, int vocabulary) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocabulary) {
      return blame(param, invalid("{} has the token id {}, but the model's ids are 0 to {}", param,
                                  token, vocabulary - 1));
    }
  }
  return Ok{};
}

Status check_prompt(std::span<const TokenId> prompt, const ModelInfo& model) {
  if (prompt.empty()) {
    return blame("prompt", invalid("the prompt is empty"));
  }
  if (std::cmp_greater(prompt.size(), model.max_prompt_tokens)) {
    const bool by_context = model.max_prompt_tokens == model.context_tokens;
    return blame("prompt", invalid("the prompt has {} tokens, but {} is {} tokens", prompt.size(),
                                   by_context ? "the model's maximum context length"
                                              : "the longest sequence that the cache holds",
                                   model.max_prompt_tokens));
  }
  return check_tokens("prompt", prompt, model.vocabulary);
}

Status check_counts(const Request& request) {
  if (request.max_new_tokens < 0) {
    return blame("max_tokens",
                 invalid("max_tokens must be at least 0, not {}", request.max_new_tokens));
  }
  if (request.min_new_tokens < 0 || request.min_new_tokens > request.max_new_tokens) {
    return blame("min_tokens", invalid("min_tokens must be from 0 to max_tokens ({}), not {}",
                                       request.max_new_tokens, request.min_new_tokens));
  }
  if (request.priority < -kMaxPriority || request.priority > kMaxPriority) {
    return blame("priority", invalid("priority must be at most {} in magnitude", kMaxPriority));
  }
  const LogprobsWanted& logprobs = request.logprobs;
  if (logprobs.top_count < 0 || logprobs.top_count > LogprobsWanted::kMaxTop) {
    return blame("top_logprobs", invalid("top_logprobs must be from 0 to {}, not {}",
                                         LogprobsWanted::kMaxTop, logprobs.top_count));
  }
  if (std::cmp_greater(logprobs.prompt_start, request.prompt.size())) {
    return blame("logprob_start_len",
                 invalid("logprob_start_len is {}, but the prompt has {} tokens",
                         logprobs.prompt_start, request.prompt.size()));
  }
  if (request.cache_salt.size() > kMaxCacheSaltBytes) {
    return blame("cache_salt", invalid("cache_salt may have at most {} bytes", kMaxCacheSaltBytes));
  }
  return Ok{};
}

Status check_stops(const Generation& generation, int vocabulary, bool has_tokenizer) {
  if (generation.stop_strings.size() > kMaxStopStrings) {
    return blame("stop", invalid("stop may have at most {} strings", kMaxStopStrings));
  }
  for (const std::string& stop : generation.stop_strings) {
    if (stop.size() > kMaxStopStringBytes) {
      return blame("stop", invalid("a stop string may have at most {} bytes", kMaxStopStringBytes));
    }
    if (!stop.empty() && !has_tokenizer) {
      return blame("stop", invalid("stop strings need a tokenizer, and this server has none; use "
                                   "stop_token_ids"));
    }
  }
  if (generation.request.stop_tokens.size() > kMaxStopTokens) {
    return blame("stop_token_ids",
                 invalid("stop_token_ids may have at most {} ids", kMaxStopTokens));
  }
  return check_tokens("stop_token_ids", generation.request.stop_tokens, vocabulary);
}

Status check_biases(std::span<const TokenBias> biases, int vocabulary) {
  if (biases.size() > Request::kMaxBiases) {
    return blame("logit_bias", invalid("logit_bias may have at most {} ids", Request::kMaxBiases));
  }
  std::vector<TokenId> tokens;
  for (const auto& [token, bias] : biases) {
    if (!(std::abs(bias) <= TokenBias::kMaxMagnitude)) {
      return blame("logit_bias", invalid("logit_bias must be at most {} in magnitude, not {}",
                                         TokenBias::kMaxMagnitude, bias));
    }
    tokens.push_back(token);
  }
  std::ranges::sort(tokens);
  if (const auto twice = std::ranges::adjacent_find(tokens); twice != tokens.end()) {
    return blame("logit_bias", invalid("logit_bias has the token id {} twice", *twice));
  }
  return check_tokens("logit_bias", tokens, vocabulary);
}

Status check_watched(std::span<const TokenId> tokens, int vocabulary) {
  if (tokens.size() > LogprobsWanted::kMaxWatched) {
    return blame("token_ids_logprob",
                 invalid("token_ids_logprob may have at most {} ids", LogprobsWanted::kMaxWatched));
  }
  return check_tokens("token_ids_logprob", tokens, vocabulary);
}

Status check_penalties(const Penalties& penalties) {
  if (!(penalties.repetition > 0 && penalties.repetition <= 2)) {
    return blame(
        "repetition_penalty",
        invalid("repetition_penalty must be above 0 and at most 2, not {}", penalties.repetition));
  }
  for (const auto& [param, value] : {std::pair("frequency_penalty", penalties.frequency),
                                     std::pair("presence_penalty", penalties.presence)}) {
    if (!(std::abs(value) <= 2)) {
      return blame(param, invalid("{} must be from -2 to 2, not {}", param, value));
    }
  }
  return Ok{};
}

}  // namespace

// The comparisons are written so that NaN fails them.
Status check_sampling(const Sampling& sampling) {
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    return blame("temperature", invalid("temperature must be finite and at least 0, not {}",
                                        sampling.temperature));
  }
  if (sampling.top_k < 0) {
    return blame("top_k", invalid("top_k must be positive, not {}", sampling.top_k));
  }
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) {
    return blame("top_p", invalid("top_p must be above 0 and at most 1, not {}", sampling.top_p));
  }
  if (!(sampling.min_p >= 0 && sampling.min_p <= 1)) {
    return blame("min_p", invalid("min_p must be from 0 to 1, not {}", sampling.min_p));
  }
  return check_penalties(sampling.penalties);
}

Status check_generation(const Generation& generation, const ModelInfo& model, bool has_tokenizer) {
  const Request& request = generation.request;
  for (const Status& status :
       {check_prompt(request.prompt, model), check_counts(request),
        check_sampling(request.sampling), check_biases(request.biases, model.vocabulary),
        check_watched(request.logprobs.watched, model.vocabulary),
        check_stops(generation, model.vocabulary, has_tokenizer)}) {
    if (!status) {
      return status;
    }
  }
  return Ok{};
}

void normalize_generation(Generation& generation, const ModelInfo& model,
                          std::span<const TokenId> eos_tokens) {
  Request& request = generation.request;
  const auto prompt_tokens = static_cast<int>(request.prompt.size());
  // The last token is sampled but never fed, so it needs no position.
  const int room_tokens = model.max_prompt_tokens - prompt_tokens + 1;
  request.max_new_tokens = std::min(request.max_new_tokens, room_tokens);
  request.logprobs.top_count = std::min(request.logprobs.top_count, model.vocabulary);
  request.logprobs.prompt_start = std::min(request.logprobs.prompt_start, prompt_tokens - 1);

  for (const auto& [start, picture] : generation.pictures) {
    request.content_spans.push_back({start, picture->tokens(), picture->hash});
  }

  // Nothing but EOS can follow the end of a grammar.
  request.masked = generation.grammar != nullptr;
  if (!generation.ignore_eos || request.masked) {
    request.stop_tokens.insert(request.stop_tokens.end(), eos_tokens.begin(), eos_tokens.end());
  }
  std::erase(generation.stop_strings, "");

  Sampling& sampling = request.sampling;
  if (sampling.temperature < kLeastTemperature || sampling.top_k == 1) {
    sampling = {.temperature = 0, .penalties = sampling.penalties};
  }
  if (sampling.top_k >= model.vocabulary) {
    sampling.top_k = 0;
  }
}

}  // namespace sapwood
