// The routes that take JSON, from a request's body to its answer. The input is an object with a
// route's path as a key and the body as its value, and with what the model writes as "reply".
#include <algorithm>
#include <map>

#include "base/utf8.h"
#include "fuzz/target.h"
#include "fuzz/targets/request_seeds.h"
#include "fuzz/targets/scripted_engine.h"
#include "server/route_table.h"
#include "server/router.h"

namespace sapwood::fuzz {
namespace {

struct Model {
  explicit Model(bool classifies) : engine(classifies) {}

  ServerOptions options{.tool_call_parser = "hermes", .reasoning_parser = "qwen3"};
  ScriptedEngine engine;
  Service service{.options = options, .engine = engine};
};

// The routes for administrators are left out: they open files and reach stores.
bool is_fuzzed(std::string_view path) {
  return std::ranges::any_of(route_table(), [&](const Route& route) {
    return route.path == path && route.work == Work::kJson && route.access == Access::kUser &&
           path != "/v1/batches";
  });
}

Model& model_for(std::string_view path) {
  static Model generator(/*classifies=*/false);
  static Model classifier(/*classifies=*/true);
  const bool reads = path == "/v1/embeddings" || path == "/encode" || path == "/v1/rerank" ||
                     path.ends_with("/classify");
  return reads ? classifier : generator;
}

// The documents of an answer, or none for a refusal. Each is strict JSON, and the server is never
// at fault.
Json::Array ask(std::string_view path, const Json& body, std::string_view reply) {
  Model& model = model_for(path);
  model.engine.set_reply(reply);
  const HttpRequest request{.method = "POST", .path = std::string(path), .body = body.dump()};
  HttpResponse response = answer(model.service, request, [] {});
  SAPWOOD_CHECK(response.status < 500);
  bool is_complete = response.source == nullptr;
  while (model.engine.step()) {
    is_complete = is_complete || response.source->produce(response.body);
  }
  SAPWOOD_CHECK(is_complete && is_valid_utf8(response.body));
  if (!response.streamed) {
    Json document = *Json::parse(response.body);
    return response.status == 200 ? Json::Array{std::move(document)} : Json::Array();
  }
  SAPWOOD_CHECK(response.body.ends_with("\n\n"));
  Json::Array events;
  for (std::string_view rest = response.body; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(line.size() + 1);
    if (!line.empty() && !line.starts_with("event: ") && line != "data: [DONE]") {
      SAPWOOD_CHECK(line.starts_with("data: "));
      events.push_back(*Json::parse(line.substr(line.find(' '))));
    }
  }
  return events;
}

using Folded = std::map<std::string, std::string>;

// Joins what a client of OpenAI's APIs would join, by choice and field.
void fold(const Json& value, const std::string& key, int64_t choice, Folded& folded) {
  static const Texts kKeys = split_words(
      "text content reasoning_content name arguments token "
      "finish_reason");
  if (value.is_array()) {
    for (const Json& item : value.as_array()) {
      fold(item, key, key == "choices" ? item["index"].as_integer() : choice, folded);
    }
  } else if (value.is_object()) {
    for (const auto& [name, member] : value.as_object()) {
      fold(member, name, choice, folded);
    }
  } else if (value.is_string() && !value.as_string().empty() &&
             std::ranges::count(kKeys, key) > 0) {
    folded[sapwood::format("{} {}", choice, key)] += value.as_string();
  }
}

Folded fold(Json::Array documents) {
  Folded folded;
  fold(std::move(documents), "", 0, folded);
  return folded;
}

bool run(std::string_view input) {
  const Result<Json> parsed = Json::parse(input);
  if (!parsed || !parsed->is_object() || parsed->as_object().empty()) {
    return false;
  }
  auto [path, body] = parsed->as_object().front();
  if (!is_fuzzed(path)) {
    return false;
  }
  const std::string reply = (*parsed)["reply"].is_string() ? (*parsed)["reply"].as_string() : "é!";
  const Json::Array documents = ask(path, body, reply);
  if (!documents.empty() && body["stream"] == Json(true) && path.ends_with("/completions")) {
    body.erase("stream");
    body.erase("stream_options");
    SAPWOOD_CHECK(fold(documents) == fold(ask(path, body, reply)));
  }
  return !documents.empty();
}

Texts seeds() {
  const Json listed = *Json::parse(kRequestSeeds);
  Texts seeds;
  for (const Json& seed : listed.as_array()) {
    seeds.push_back(seed.dump());
  }
  return seeds;
}

Texts words() {
  return split_words(R"(required none any disabled system <think> </think> <tool_call> </tool_call>
      <end> # #/$defs/a (?= \K {2,1} {99999} [^ \p{L} (a*)* ::= root | \u0000 allOf oneOf not)");
}

}  // namespace

const Target kRequests{"requests", run, seeds, words, 2048};

}  // namespace sapwood::fuzz
