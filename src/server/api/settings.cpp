#include "server/api/settings.h"

#include <algorithm>

#include "engine/validation.h"

namespace sapwood {
namespace {

constexpr double kMaxTemperature = 1e6;

void read_sampling(Fields& fields, int vocabulary, Sampling& sampling) {
  sampling.temperature =
      fields.number("temperature", 0, kMaxTemperature).value_or(sampling.temperature);
  if (const auto top_k = fields.integer("top_k", -1)) {
    sampling.top_k = std::clamp<int64_t>(*top_k, 0, vocabulary);
  }
  // The most likely token always passes, so 0 and the least positive number mean the same.
  if (const auto top_p = fields.number("top_p", 0, 1)) {
    sampling.top_p = std::max<float>(*top_p, std::numeric_limits<float>::min());
  }
  sampling.min_p = fields.number("min_p", 0, 1).value_or(sampling.min_p);
}

// The engine checks these limits too, but only after they have been copied for every choice.
void read_stops(Fields& fields, int vocabulary, Generation& generation) {
  generation.stop_strings = fields.texts("stop", kMaxStopStrings, kMaxStopStringBytes);
  generation.request.stop_tokens =
      fields.tokens("stop_token_ids", fields.get("stop_token_ids"), vocabulary);
  if (generation.request.stop_tokens.size() > kMaxStopTokens) {
    fields.fail("stop_token_ids", format("may list at most {} ids", kMaxStopTokens));
  }
  generation.ignore_eos = fields.flag("ignore_eos").value_or(false);
  generation.keep_stop = fields.flag("no_stop_trim").value_or(false);
}

}  // namespace

void read_settings(const Call& call, Fields& fields, std::string_view seed_name,
                   Generation& generation) {
  read_sampling(fields, call.model().vocabulary, generation.request.sampling);
  if (const auto seed = fields.integer(seed_name, Fields::kLowest)) {
    generation.request.sampling.seed = static_cast<uint64_t>(*seed);
    generation.has_seed = true;
  }
  read_stops(fields, call.model().vocabulary, generation);
  generation.skip_special_tokens = fields.flag("skip_special_tokens").value_or(true);
  fields.accept("spaces_between_special_tokens");  // it has no effect on a tokenizer.json

  fields.refuse({"frequency_penalty", "presence_penalty", "logit_bias", "min_tokens",
                 "min_new_tokens", "stop_regex", "json_schema", "regex", "ebnf", "structural_tag",
                 "custom_params", "watermark"});
  for (const std::string_view name : {"repetition_penalty", "beam_width"}) {
    if (fields.number(name, 0, kMaxChoices).value_or(1) != 1) {
      fields.fail(name, "is not supported, other than as 1");
    }
  }
}

std::optional<int> read_token_limit(Fields& fields, std::string_view name) {
  const std::optional<int64_t> limit = fields.integer(name, 0);
  return limit ? std::optional<int>(std::min<int64_t>(*limit, kUnlimitedTokens)) : std::nullopt;
}

std::string read_cache_salt(Fields& fields) {
  const std::string salt = fields.text("cache_salt", kMaxNameBytes).value_or("");
  const std::string extra = fields.text("extra_key", kMaxNameBytes).value_or("");
  // The length keeps ("ab", "c") apart from ("a", "bc").
  return salt.empty() && extra.empty() ? "" : sapwood::format("{}:{}{}", salt.size(), salt, extra);
}

void refuse_extensions(Fields& fields) {
  fields.refuse({"lora_path", "session_params", "input_embeds", "image_data", "video_data",
                 "audio_data", "custom_logit_processor", "return_hidden_states",
                 "return_routed_experts"});
}

}  // namespace sapwood
