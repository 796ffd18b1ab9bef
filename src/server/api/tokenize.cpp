// /tokenize and /detokenize. Each takes one input or a list, and answers in the same shape.
#include "server/api/prompts.h"
#include "server/responses.h"

namespace sapwood {
namespace {

Json in_shape(Json::Array results, bool is_list) {
  return is_list ? Json(std::move(results)) : std::move(results.front());
}

}  // namespace

Result<HttpResponse> routes::tokenize(Call& call) {
  Fields& fields = call.fields;
  if (fields.has("prompt") == fields.has("messages")) {
    return invalid("exactly one of prompt and messages is required");
  }
  const bool adds_special_tokens = fields.flag("add_special_tokens").value_or(true);
  const bool is_list = fields.get("prompt").is_array();
  Json::Array tokens;
  Json::Array counts;
  const auto add = [&](const std::vector<TokenId>& ids) {
    tokens.push_back(Json::array_of(ids));
    counts.emplace_back(ids.size());
  };
  if (fields.has("messages")) {
    add(encode_chat(call));
  } else if (require_tokenizer(call, "prompt")) {
    for (const Json& text : inputs_of(fields.get("prompt"), is_list)) {
      if (!text.is_string()) {
        fields.fail("prompt", "must be a text or a list of texts");
        break;
      }
      add(call.tokenizer()->encode(text.as_string(), adds_special_tokens));
    }
  }
  if (fields.failed()) {
    return fields.error();
  }
  Json reply = Json::object();
  reply.set("tokens", in_shape(std::move(tokens), is_list));
  reply.set("count", in_shape(std::move(counts), is_list));
  reply.set("max_model_len", call.model().context_tokens);
  return json_response(reply);
}

Result<HttpResponse> routes::detokenize(Call& call) {
  Fields& fields = call.fields;
  if (!fields.has("tokens")) {
    fields.fail("tokens", "is required");
  }
  const bool skips_special_tokens = fields.flag("skip_special_tokens").value_or(true);
  const bool is_list = is_batch(fields.get("tokens"));
  Json::Array texts;
  if (require_tokenizer(call, "tokens")) {
    const int vocabulary = std::max(call.model().vocabulary, call.tokenizer()->size());
    for (const Json& list : inputs_of(fields.get("tokens"), is_list)) {
      const std::vector<TokenId> ids = fields.tokens("tokens", list, vocabulary);
      texts.emplace_back(call.tokenizer()->decode(ids, skips_special_tokens));
    }
  }
  if (fields.failed()) {
    return fields.error();
  }
  return json_response(Json::object({{"text", in_shape(std::move(texts), is_list)}}));
}

}  // namespace sapwood
