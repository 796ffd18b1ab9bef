#include "server/api/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "engine/requests/validation.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

constexpr double kMaxTemperature = 1e6;
constexpr size_t kMaxCopiedConstraintBytes = size_t{256} << 20;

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

  Penalties& penalties = sampling.penalties;
  penalties.repetition = fields.number("repetition_penalty", 0, 2).value_or(penalties.repetition);
  penalties.frequency = fields.number("frequency_penalty", -2, 2).value_or(penalties.frequency);
  penalties.presence = fields.number("presence_penalty", -2, 2).value_or(penalties.presence);
}

std::vector<TokenBias> read_biases(Fields& fields, int vocabulary) {
  constexpr std::string_view kName = "logit_bias";
  const Json& value = fields.get(kName);
  if (value.is_null()) {
    return {};
  }
  if (!value.is_object() || value.as_object().size() > Request::kMaxBiases) {
    fields.fail(kName, format("must be an object with at most {} token ids", Request::kMaxBiases));
    return {};
  }
  std::vector<TokenBias> biases;
  for (const auto& [key, bias] : value.as_object()) {
    TokenId token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocabulary) {
      fields.fail(kName, sapwood::format("must have token ids from 0 to {} as keys, not \"{}\"",
                                         vocabulary - 1, key.substr(0, 20)));
    } else if (!bias.is_number() || std::abs(bias.as_number()) > TokenBias::kMaxMagnitude) {
      fields.fail(kName, format("must have numbers of at most {} in magnitude as values",
                                TokenBias::kMaxMagnitude));
    } else {
      biases.push_back({token, static_cast<float>(bias.as_number())});
    }
  }
  return biases;
}

// SGLang's older form lists "structures" and "triggers", where XGrammar's has a "format".
Json modernize_structural_tag(const Json& tag) {
  if (!tag["structures"].is_array()) {
    return tag;
  }
  Json tags = Json::array();
  for (const Json& structure : tag["structures"].as_array()) {
    const Json& schema = structure["schema"];
    const Json content = Json::object(
        {{"type", "json_schema"}, {"json_schema", schema.is_null() ? Json(true) : schema}});
    tags.push_back(Json::object({{"type", "tag"},
                                 {"begin", structure["begin"]},
                                 {"content", content},
                                 {"end", structure["end"]}}));
  }
  const Json format =
      Json::object({{"type", "triggered_tags"}, {"triggers", tag["triggers"]}, {"tags", tags}});
  return Json::object({{"type", "structural_tag"}, {"format", format}});
}

void set_constraint(Fields& fields, std::string_view name, Constraint wanted,
                    Constraint& constraint) {
  if (constraint.kind != Constraint::Kind::kNone) {
    fields.fail(name, "cannot go with another constraint on the output");
  } else if (wanted.text.size() > Constraint::kMaxBytes) {
    fields.fail(name, format("may be at most {} bytes long", Constraint::kMaxBytes));
  } else {
    constraint = std::move(wanted);
  }
}

// Each is a string, and those that hold JSON may also be that JSON itself.
void read_constraint(Fields& fields, Constraint& constraint) {
  using enum Constraint::Kind;
  for (const auto& [name, kind] :
       {std::pair("json_schema", kJsonSchema), std::pair("regex", kRegex), std::pair("ebnf", kEbnf),
        std::pair("structural_tag", kStructuralTag)}) {
    const Json& value = fields.get(name);
    std::string text = value.is_object() && (kind == kJsonSchema || kind == kStructuralTag)
                           ? value.dump()
                           : fields.text(name, Constraint::kMaxBytes).value_or("");
    if (kind == kStructuralTag && !text.empty()) {
      const Result<Json> tag = Json::parse(text);
      text = tag ? modernize_structural_tag(*tag).dump() : text;
    }
    if (!text.empty()) {
      set_constraint(fields, name, {kind, std::move(text)}, constraint);
    }
  }
}

// The engine checks these limits too, but only after they have been copied for every choice.
void read_stops(Fields& fields, int vocabulary, Generation& generation) {
  generation.stop_strings = fields.texts("stop", kMaxStopStrings, kMaxStopStringBytes);
  generation.request.stop_tokens =
      fields.tokens("stop_token_ids", fields.get("stop_token_ids"), vocabulary);
  if (generation.request.stop_tokens.size() > kMaxStopTokens) {
    fields.fail("stop_token_ids", format("may list at most {} ids", kMaxStopTokens));
  }
  generation.stop_patterns = fields.texts("stop_regex", kMaxStopStrings, kMaxStopStringBytes);
  std::erase(generation.stop_patterns, "");
  for (const std::string_view name : {"min_tokens", "min_new_tokens"}) {
    generation.request.min_new_tokens =
        read_token_limit(fields, name).value_or(generation.request.min_new_tokens);
  }
  generation.ignore_eos = fields.flag("ignore_eos").value_or(false);
  generation.keep_stop = fields.flag("no_stop_trim").value_or(false);
}

std::string read_cache_salt(Fields& fields) {
  const std::string salt = fields.text("cache_salt", kMaxNameBytes).value_or("");
  const std::string extra = fields.text("extra_key", kMaxNameBytes).value_or("");
  // The length keeps ("ab", "c") apart from ("a", "bc").
  return salt.empty() && extra.empty() ? "" : sapwood::format("{}:{}{}", salt.size(), salt, extra);
}

}  // namespace

void read_settings(const Call& call, Fields& fields, std::string_view seed_name,
                   Generation& generation) {
  read_sampling(fields, call.model().vocabulary, generation.request.sampling);
  if (const auto seed = fields.integer(seed_name, Fields::kLowest)) {
    generation.request.sampling.seed = static_cast<uint64_t>(*seed);
    generation.has_seed = true;
  }
  generation.request.biases = read_biases(fields, call.model().vocabulary);
  read_constraint(fields, generation.constraint);
  read_stops(fields, call.model().vocabulary, generation);
  generation.skip_special_tokens = fields.flag("skip_special_tokens").value_or(true);
  fields.accept("spaces_between_special_tokens");  // it has no effect on a tokenizer.json

  fields.refuse({"custom_params", "watermark"});
  if (fields.number("beam_width", 0, kMaxChoices).value_or(1) != 1) {
    fields.fail("beam_width", "is not supported, other than as 1");
  }
}

void read_response_format(Fields& fields, Constraint& constraint) {
  constexpr std::string_view kName = "response_format";
  using enum Constraint::Kind;
  Fields wanted = fields.child(kName);
  const std::string type = wanted.text("type", kMaxNameBytes).value_or("text");
  if (type == "json_object") {
    const std::string any_object = R"({"type":"object","additionalProperties":true})";
    set_constraint(fields, kName, {kJsonSchema, any_object}, constraint);
  } else if (type == "json_schema") {
    const Json& schema = wanted.child("json_schema").get("schema");
    if (!schema.is_object() && !schema.is_bool()) {
      wanted.fail("json_schema.schema", "must be a JSON schema");
    }
    set_constraint(fields, kName, {kJsonSchema, schema.dump()}, constraint);
  } else if (type == "structural_tag") {
    const Json tag = modernize_structural_tag(fields.get(kName));
    set_constraint(fields, kName, {kStructuralTag, tag.dump()}, constraint);
  } else if (type != "text") {
    wanted.fail("type", "must be text, json_object, json_schema or structural_tag");
  }
}

void read_request_fields(Fields& fields, Request& request) {
  request.cache_salt = read_cache_salt(fields);
  request.priority = fields.integer("priority", -kMaxPriority, kMaxPriority).value_or(0);
  request.wants_states = fields.flag("return_hidden_states").value_or(false);
}

void read_replica(Call& call, Fields& fields, Generation& generation) {
  if (call.model().replicas == 1) {
    return;  // there is nothing to choose
  }
  for (const std::string_view name : {"data_parallel_rank", "routed_dp_rank"}) {
    if (const auto replica = fields.integer(name, 0, call.model().replicas - 1)) {
      generation.replica = static_cast<int>(*replica);
    }
  }
}

void check_copies(Fields& fields, const Generation& generation, size_t prompts) {
  if (generation.constraint.text.size() * prompts > kMaxCopiedConstraintBytes) {
    fields.fail(invalid("the size of a constraint times the number of prompts may be at most {}",
                        format_bytes(kMaxCopiedConstraintBytes)));
  }
}

std::optional<int> read_token_limit(Fields& fields, std::string_view name) {
  const std::optional<int64_t> limit = fields.integer(name, 0);
  return limit ? std::optional<int>(std::min<int64_t>(*limit, kUnlimitedTokens)) : std::nullopt;
}

std::string read_job_id(Fields& fields, std::string_view random_prefix) {
  const std::string id = fields.text("rid", kMaxNameBytes).value_or("");
  return id.empty() ? random_id(random_prefix) : id;
}

void refuse_extensions(Fields& fields) {
  fields.refuse({"session_params", "input_embeds", "image_data", "video_data", "audio_data",
                 "custom_logit_processor", "return_routed_experts"});
}

}  // namespace sapwood
