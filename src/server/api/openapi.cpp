// /openapi.json. Paths, methods and access come from the route table, and this file adds the words.
#include <algorithm>

#include "base/version.h"
#include "server/api/routes.h"
#include "server/responses.h"
#include "server/route_table.h"

namespace sapwood {
namespace {

struct Description {
  decltype(Route::answer) answer;
  std::string_view summary;
  std::string_view example = {};  // of a JSON body, which also gives its schema the main fields
};

// clang-format off
constexpr Description kDescriptions[] = {
    {routes::chat_completions, "Answer a chat",
     R"({"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 16,
         "temperature": 0.7, "top_p": 0.9, "n": 1, "stop": ["END"], "stream": false})"},
    {routes::completions, "Continue a text",
     R"({"prompt": "Once upon a time", "max_tokens": 16, "temperature": 0.7, "top_p": 0.9, "n": 1,
         "stop": ["END"], "echo": false, "stream": false})"},
    {routes::create_response, "Answer a chat, in the form of OpenAI's Responses API",
     R"({"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 16, "store": true,
         "stream": false})"},
    {routes::stored_response, "Retrieve or delete a stored response"},
    {routes::cancel_response, "Cancel a response that runs in the background"},
    {routes::create_message, "Answer a chat, in Anthropic's form",
     R"({"messages": [{"role": "user", "content": "Hello"}], "system": "Be brief.",
         "max_tokens": 16, "stream": false})"},
    {routes::count_message_tokens, "Count the prompt tokens of a chat in Anthropic's form",
     R"({"messages": [{"role": "user", "content": "Hello"}]})"},
    {routes::generate, "Continue a text, in SGLang's native form",
     R"({"text": "Once upon a time", "sampling_params": {"max_new_tokens": 16, "temperature": 0.7},
         "return_logprob": false, "stream": false})"},
    {routes::tokenize, "Turn text or messages into token ids",
     R"({"prompt": "Once upon a time", "add_special_tokens": true})"},
    {routes::detokenize, "Turn token ids into text",
     R"({"tokens": [10, 11], "skip_special_tokens": true})"},
    {routes::embeddings, "Embed texts", R"({"input": ["A tree"], "encoding_format": "float"})"},
    {routes::encode, "Embed texts or get their logits, in SGLang's form", R"({"text": "A tree"})"},
    {routes::classify, "Classify texts", R"({"input": ["A tree"]})"},
    {routes::rerank, "Order documents by their relevance to a query",
     R"({"query": "Trees", "documents": ["An oak", "A car"], "top_n": 1})"},
    {routes::score, "Score items that follow a query",
     R"({"query": "An oak is a", "items": [" tree:"], "label_token_ids": [10, 11]})"},
    {routes::upload_file, "Upload a file"},
    {routes::list_files, "List the files"},
    {routes::retrieve_file, "Describe a file"},
    {routes::file_content, "Download a file"},
    {routes::delete_file, "Delete a file"},
    {routes::create_batch, "Start a batch",
     R"({"input_file_id": "file-123", "endpoint": "/v1/chat/completions",
         "completion_window": "24h", "metadata": {"job": "nightly"}})"},
    {routes::list_batches, "List the batches"},
    {routes::retrieve_batch, "Describe a batch"},
    {routes::cancel_batch, "Cancel a batch"},
    {routes::health, "Say whether the server is ready"},
    {routes::health_generate, "Say whether the model produces tokens"},
    {routes::list_models, "List the model and its adapters"},
    {routes::retrieve_model, "Describe the model, in OpenAI's form"},
    {routes::model_info, "Describe the model, in SGLang's form"},
    {routes::server_info, "List the resolved flags"},
    {routes::loads, "Report the load"},
    {routes::get_load, "Report the load, as SGLang's router reads it"},
    {routes::metrics, "Export Prometheus metrics; needs --enable-metrics"},
    {routes::openapi, "Describe the routes"},
    {routes::page, "Serve the web page"},
    {routes::page_file, "Serve a script, style sheet or icon of the web page"},
    {routes::flush_cache, "Empty the prefix cache"},
    {routes::describe_storage, "Describe the cache's store"},
    {routes::attach_storage, "Attach a store to the cache", R"({"hicache_storage_backend": "file"})"},
    {routes::detach_storage, "Detach the cache's store"},
    {routes::clear_storage, "Empty the cache's store"},
    {routes::abort_request, "Abort requests", R"({"rid": "job-1", "abort_all": false})"},
    {routes::pause_generation, "Abort or hold the open requests, and hold new ones", R"({"mode": "abort"})"},
    {routes::continue_generation, "Release the held requests"},
    {routes::start_profile, "Begin to record a trace for Perfetto",
     R"({"start_step": 0, "num_steps": 100})"},
    {routes::stop_profile, "End the trace, and name its file"},
    {routes::load_adapter, "Load a LoRA adapter",
     R"({"lora_name": "sql", "lora_path": "/adapters/sql", "pinned": false})"},
    {routes::unload_adapter, "Unload a LoRA adapter", R"({"lora_name": "sql"})"},
    {routes::update_weights, "Replace the model's weights",
     R"({"model_path": "/checkpoints/step-100", "weight_version": "100"})"},
    {routes::update_weight_version, "Rename the weights' version",
     R"({"new_version": "default", "abort_all_requests": false})"},
    {routes::release_memory, "Free the cache, the weights or both", R"({"tags": ["kv_cache"]})"},
    {routes::check_weights, "Hash the weights where they lie", R"({"action": "checksum"})"},
    {routes::resume_memory, "Take back what was freed", R"({"tags": ["kv_cache"]})"},
};
// clang-format on

constexpr std::string_view kUploadBody = R"({"content": {"multipart/form-data": {"schema": {
    "type": "object", "required": ["file", "purpose"], "properties": {
      "file": {"type": "string", "format": "binary"}, "purpose": {"type": "string"}}}}}})";

constexpr std::string_view kResponses = R"({
    "200": {"description": "Success"},
    "default": {"description": "An error", "content": {"application/json": {
      "schema": {"$ref": "#/components/schemas/Error"}}}}})";

constexpr std::string_view kComponents = R"({
    "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    "schemas": {"Error": {"type": "object", "properties": {"error": {
      "type": "object", "properties": {"message": {"type": "string"}, "type": {"type": "string"}}
    }}}}})";

// Lists and strings get no type, because most such fields take either.
Json schema_of(const Json& example) {
  if (example.is_bool()) {
    return Json::object({{"type", "boolean"}});
  }
  if (example.is_number()) {
    return Json::object({{"type", example.is_integer() ? "integer" : "number"}});
  }
  if (!example.is_object()) {
    return Json::object();
  }
  Json properties = Json::object();
  for (const auto& [name, value] : example.as_object()) {
    properties.set(name, schema_of(value));
  }
  return Json::object({{"type", "object"}, {"properties", properties}});
}

Json json_body(const Json& example) {
  const Json media = Json::object({{"schema", schema_of(example)}, {"example", example}});
  return Json::object({{"content", Json::object({{"application/json", media}})}});
}

Json describe(const Route& route) {
  Json operation = Json::object();
  const auto* words = std::ranges::find(kDescriptions, route.answer, &Description::answer);
  if (words != std::end(kDescriptions)) {
    operation.set("summary", words->summary);
    if (!words->example.empty()) {
      operation.set("requestBody", json_body(*Json::parse(words->example)));
    }
  }
  if (route.work == Work::kUpload) {
    operation.set("requestBody", *Json::parse(kUploadBody));
  }
  if (const size_t open = route.path.find('{'); open != std::string_view::npos) {
    const std::string_view name = route.path.substr(open + 1, route.path.find('}') - open - 1);
    const Json parameter = Json::object({{"name", name},
                                         {"in", "path"},
                                         {"required", true},
                                         {"schema", Json::object({{"type", "string"}})}});
    operation.set("parameters", Json::array({parameter}));
  }
  if (route.access != Access::kOpen) {
    operation.set("tags", Json::array({route.access == Access::kAdmin ? "admin" : "user"}));
    operation.set("security", Json::array({Json::object({{"key", Json::array()}})}));
  }
  operation.set("responses", *Json::parse(kResponses));
  return operation;
}

}  // namespace

Result<HttpResponse> routes::openapi(Call& /*call*/) {
  Json paths = Json::object();
  for (const Route& route : route_table()) {
    Json item = paths[route.path].is_null() ? Json::object() : paths[route.path];
    for (const std::string_view method : {"GET", "POST", "PUT", "DELETE"}) {
      if (route.allows(method)) {
        item.set(to_lower(method), describe(route));
      }
    }
    paths.set(route.path, std::move(item));
  }
  return json_response(
      Json::object({{"openapi", "3.1.0"},
                    {"info", Json::object({{"title", "Sapwood"}, {"version", version()}})},
                    {"paths", paths},
                    {"components", *Json::parse(kComponents)}}));
}

}  // namespace sapwood
