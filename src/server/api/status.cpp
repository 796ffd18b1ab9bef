// The routes that describe the server: its health, model, flags and load.
#include <ctime>

#include "base/version.h"
#include "engine/adapter_library.h"
#include "engine/weights/live_weights.h"
#include "server/api/routes.h"
#include "server/random_id.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr auto kMaxSilence = std::chrono::seconds(20);

class EmptyWriter final : public WholeReplyWriter {
  void write_whole(std::string& /*out*/, std::span<const Choice> /*choices*/,
                   std::span<const Chunk> /*chunks*/) override {}
};

Json model_card(const Call& call) {
  return Json::object({{"id", call.service.model_name},
                       {"object", "model"},
                       {"created", call.service.started_unix_seconds},
                       {"owned_by", "sapwood"},
                       {"root", call.service.model_name},
                       {"parent", nullptr},
                       {"max_model_len", call.model().context_tokens}});
}

// The model's, then its adapters'.
Json::Array model_cards(const Call& call) {
  Json::Array cards = {model_card(call)};
  if (const AdapterLibrary* adapters = call.service.engine.adapters()) {
    for (const AdapterSource& source : adapters->list()) {
      Json& card = cards.emplace_back(model_card(call));
      card.set("id", source.name);
      card.set("root", source.path);
      card.set("parent", call.service.model_name);
    }
  }
  return cards;
}

WeightsState weights_state(const Call& call) {
  const LiveWeights* weights = call.service.engine.weights();
  return weights != nullptr ? weights->state()
                            : WeightsState{call.model().model_path, call.model().weight_version};
}

Json current_load(const Call& call) {
  const EngineLoad load = call.service.engine.load();
  const Activity activity = call.service.dispatcher.metrics().activity();
  const int64_t capacity = call.model().cache_tokens;
  return Json::object({{"dp_rank", 0},
                       {"num_running_reqs", load.running_requests},
                       {"num_waiting_reqs", load.waiting_requests},
                       {"num_used_tokens", load.used_tokens},
                       {"num_total_tokens", load.used_tokens + activity.pending_prompt_tokens},
                       {"num_cached_tokens", load.cached_tokens},
                       {"max_total_num_tokens", capacity},
                       {"token_usage", static_cast<double>(load.used_tokens) / capacity},
                       {"gen_throughput", activity.output_tokens_per_second},
                       {"cache_hit_rate", activity.cache_hit_rate},
                       {"max_running_requests", call.model().max_running_requests},
                       {"is_paused", call.service.dispatcher.is_paused()}});
}

// The flags whose defaults depend on the model or the device, as they came out.
void resolve_limits(Json& flags, const ModelInfo& model) {
  for (const std::string_view name : {"chunked_prefill_size", "max_prefill_tokens"}) {
    const Json& given = flags[name];
    if (!given.is_integer() || given.as_integer() > 0) {  // the others turn chunking off
      flags.set(name, model.step_tokens);
    }
  }
  flags.set("max_total_tokens", model.cache_tokens);
  if (flags["kv_cache_dtype"] == "auto") {
    flags.set("kv_cache_dtype", model.dtype);
  }
  // Routers read these.
  for (const std::string_view name : {"tp_size", "pp_size", "dp_size"}) {
    if (flags[name].is_null()) {
      flags.set(name, 1);
    }
  }
}

}  // namespace

// The router answers 503 itself while the server starts or stops.
Result<HttpResponse> routes::health(Call& /*call*/) {
  return HttpResponse{};
}

// Behind a long queue the probe would time out, so there recent output is proof enough.
Result<HttpResponse> routes::health_generate(Call& call) {
  Dispatcher& dispatcher = call.service.dispatcher;
  const auto silence = Metrics::Clock::now() - dispatcher.metrics().last_chunk_time();
  const bool is_working = call.service.engine.load().running_requests > 0 && silence < kMaxSilence;
  if (is_working || dispatcher.is_paused() || call.service.engine.load().is_released) {
    return HttpResponse{};
  }
  Job job{.id = random_id("health-")};
  job.prompts.push_back({.generation = {.request = {.prompt = {0}, .max_new_tokens = 1}}});
  return dispatcher.start(std::move(job), std::make_unique<EmptyWriter>(), call.wake, Lane::kProbe);
}

Result<HttpResponse> routes::list_models(Call& call) {
  return json_response(Json::object({{"object", "list"}, {"data", model_cards(call)}}));
}

Result<HttpResponse> routes::retrieve_model(Call& call) {
  const std::string_view name = call.path_id;
  for (const Json& card : model_cards(call)) {
    if (card["id"].as_string() == name) {
      return json_response(card);
    }
  }
  return Error{.message = sapwood::format("there is no model '{}'; this server has '{}'", name,
                                          call.service.model_name),
               .param = "model",
               .kind = ErrorKind::kNotFound};
}

Result<HttpResponse> routes::model_info(Call& call) {
  const ModelInfo& model = call.model();
  const ReplyFormat& replies = call.service.chat_format.replies;
  const auto name_of = [](const auto* format) { return format ? format->names.front() : Json(); };
  const WeightsState weights = weights_state(call);
  return json_response(Json::object({{"model_path", weights.model_path},
                                     {"weight_version", weights.version},
                                     {"served_model_name", call.service.model_name},
                                     {"tokenizer_path", model.tokenizer_path},
                                     {"is_generation", model.readout == nullptr},
                                     {"tool_call_parser", name_of(replies.tools)},
                                     {"reasoning_parser", name_of(replies.reasoning)},
                                     {"has_image_understanding", call.model().images != nullptr},
                                     {"has_audio_understanding", false},
                                     {"model_type", model.model_type},
                                     {"architectures", Json::array_of(model.architectures)},
                                     {"vocab_size", model.vocabulary}}));
}

Result<HttpResponse> routes::server_info(Call& call) {
  const ModelInfo& model = call.model();
  const ServerOptions& options = call.service.options;
  const auto redacted = [](const std::string& key) { return key.empty() ? Json() : "<redacted>"; };
  const WeightsState weights = weights_state(call);
  Json state = current_load(call);
  if (model.speculates) {
    state.set("avg_spec_accept_length",
              call.service.dispatcher.metrics().acceptance().tokens_per_step());
  }
  const Json::Object resolved = {{"api_key", redacted(options.api_key)},
                                 {"admin_api_key", redacted(options.admin_api_key)},
                                 {"port", options.port},
                                 {"model_path", weights.model_path},
                                 {"weight_version", weights.version},
                                 {"tokenizer_path", model.tokenizer_path},
                                 {"served_model_name", call.service.model_name},
                                 {"device", model.device},
                                 {"dtype", model.dtype},
                                 {"context_length", model.context_tokens},
                                 {"page_size", model.page_tokens},
                                 {"max_running_requests", model.max_running_requests},
                                 {"max_total_num_tokens", model.cache_tokens},
                                 {"max_req_input_len", model.max_prompt_tokens},
                                 {"status", "ready"},
                                 {"version", version()},
                                 {"internal_states", Json::array({state})}};
  Json info = options.flags;
  resolve_limits(info, model);
  for (const auto& [name, value] : resolved) {
    info.set(name, value);
  }
  return json_response(info);
}

Result<HttpResponse> routes::get_load(Call& call) {
  const Json load = current_load(call);
  const int64_t waiting = load["num_waiting_reqs"].as_integer();
  return json_response(
      Json::array({Json::object({{"dp_rank", 0},
                                 {"num_reqs", load["num_running_reqs"].as_integer() + waiting},
                                 {"num_waiting_reqs", waiting},
                                 {"num_tokens", load["num_total_tokens"]}})}));
}

Result<HttpResponse> routes::metrics(Call& call) {
  const Service& service = call.service;
  if (!service.options.enable_metrics) {
    return error_response(404, "metrics are off; start the server with --enable-metrics");
  }
  return HttpResponse{.headers = {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}},
                      .body = service.dispatcher.metrics().render(
                          service.model_name, service.engine.load(), call.model().cache_tokens)};
}

Result<HttpResponse> routes::loads(Call& call) {
  if (const std::string form = call.request.parameter("format"); !form.empty() && form != "json") {
    return Error{.message = "format must be json; see /metrics for Prometheus", .param = "format"};
  }
  if (const std::string rank = call.request.parameter("dp_rank"); !rank.empty() && rank != "0") {
    return Error{.message = "dp_rank must be 0, whose entry is the sum of all replicas",
                 .param = "dp_rank"};
  }
  return json_response(Json::object({{"timestamp", std::time(nullptr)},
                                     {"version", version()},
                                     {"loads", Json::array({current_load(call)})}}));
}

}  // namespace sapwood
