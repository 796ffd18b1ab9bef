#include "server/api/reading.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "server/api/adapters.h"
#include "server/api/prompts.h"
#include "server/api/settings.h"
#include "text/tokenizer/unicode.h"

namespace sapwood {
namespace {

class WholeWriter final : public WholeReplyWriter {
 public:
  explicit WholeWriter(ReadingWriter write) : write_(std::move(write)) {}

 private:
  void write_whole(std::string& out, std::span<const Choice> choices,
                   std::span<const Chunk> chunks) override {
    JsonWriter json(out);
    write_(json, choices, chunks);
  }

  ReadingWriter write_;
};

size_t truncation_limit(const Call& call) {
  return call.service.options.allow_auto_truncate ? call.model().max_prompt_tokens : SIZE_MAX;
}

Prompt make_prompt(Call& call, std::string_view name, TypedTokens input) {
  if (input.tokens.empty()) {
    call.fields.fail(name, "must not be empty");
  }
  Prompt prompt;
  prompt.generation.request.prompt = std::move(input.tokens);
  prompt.generation.token_types = std::move(input.types);
  return prompt;
}

}  // namespace

std::vector<TokenId> encode_bare(Call& call, std::string_view name, const Json& text) {
  if (!text.is_string()) {
    call.fields.fail(name, sapwood::format("must hold text, not {}", text.kind()));
  }
  if (call.fields.failed() || !require_tokenizer(call, name)) {
    return {};
  }
  const bool lowers = call.model().readout && call.model().readout->lowercases();
  return call.tokenizer()->encode(
      lowers ? tokenization::lowercase(text.as_string()) : text.as_string(),
      /*add_special_tokens=*/false);
}

Prompt frame_input(Call& call, std::string_view name, std::span<const TokenId> first,
                   const std::vector<TokenId>* second) {
  if (call.fields.failed()) {
    return {};
  }
  const Framings& framings = call.tokenizer()->framings();
  if (second == nullptr) {
    return make_prompt(call, name, framings.single.apply(first, {}, truncation_limit(call)));
  }
  if (framings.pair.pieces.empty()) {
    call.fields.fail(name, "needs a tokenizer with a template for pairs of texts");
  }
  return make_prompt(call, name, framings.pair.apply(first, *second, truncation_limit(call)));
}

Prompt read_input(Call& call, std::string_view name, const Json& value) {
  if (!value.is_array()) {
    return frame_input(call, name, encode_bare(call, name, value));
  }
  std::vector<TokenId> tokens = call.fields.tokens(name, value, call.model().vocabulary);
  tokens.resize(std::min(tokens.size(), truncation_limit(call)));
  return make_prompt(call, name, {std::move(tokens)});
}

std::span<const Json> list_inputs(Call& call, std::string_view name) {
  const Json& value = call.fields.get(name);
  const std::span<const Json> items = inputs_of(value, is_batch(value));
  if (value.is_null() || value == Json::array()) {
    call.fields.fail(name, value.is_null() ? "is required" : "must not be empty");
  } else if (items.size() > kMaxChoices) {
    call.fields.fail(name, sapwood::format("may list at most {} inputs", kMaxChoices));
  }
  return call.fields.failed() ? items.first(0) : items;
}

// A decoder's state is the one that its first token would come from.
Result<HttpResponse> start_reading(Call& call, std::vector<Prompt> prompts, ReadingWriter write) {
  refuse_extensions(call.fields);
  Generation adapted;
  read_adapter(call, call.fields, adapted, call.fields.text("model", kMaxNameBytes).value_or(""));
  Request shared;
  read_request_fields(call.fields, shared);
  for (Prompt& prompt : prompts) {
    Request& request = prompt.generation.request;
    prompt.generation.adapter = adapted.adapter;
    request.adapter_identity = adapted.request.adapter_identity;
    request.cache_salt = shared.cache_salt;
    request.priority = shared.priority;
    request.max_new_tokens = 1;
    request.sampling.temperature = 0;
    request.wants_states = call.model().readout != nullptr;
  }
  Job job{.id = read_job_id(call.fields, ""), .prompts = std::move(prompts), .only_reads = true};
  return call.start(std::move(job), std::make_unique<WholeWriter>(std::move(write)));
}

void write_reading_usage(JsonWriter& json, std::string_view model,
                         std::span<const Choice> choices) {
  size_t tokens = 0;
  int64_t cached_tokens = 0;
  for (const Choice& choice : choices) {
    tokens += choice.request().prompt.size();
    cached_tokens += choice.cached_tokens;
  }
  json.field("model", model).key("usage").begin_object();
  json.field("prompt_tokens", tokens).field("completion_tokens", 0).field("total_tokens", tokens);
  json.key("prompt_tokens_details").begin_object().field("cached_tokens", cached_tokens);
  json.end_object().end_object();
}

void apply_softmax(std::span<float> values, double temperature) {
  const float top = std::ranges::max(values);
  float total = 0;
  for (float& value : values) {
    value = static_cast<float>(std::exp((value - top) / temperature));
    total += value;
  }
  for (float& value : values) {
    value /= total;
  }
}

}  // namespace sapwood
