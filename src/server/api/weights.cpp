// The routes that a trainer uses: new weights, and the release of memory.
#include "engine/weights/live_weights.h"
#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr size_t kMaxTags = 8;

Status change_weights(Call& call, const std::function<Status(LiveWeights&)>& change) {
  if (call.fields.failed()) {
    return call.fields.error();
  }
  LiveWeights* weights = call.service.engine.weights();
  if (weights == nullptr) {
    return invalid("this is not supported by embedders, classifiers or disaggregated servers");
  }
  return change(*weights);
}

HttpResponse answer(const Status& status, std::string_view done, Json body = Json::object()) {
  body.set("success", static_cast<bool>(status));
  body.set("message", status ? done : std::string_view(status.error().message));
  HttpResponse response = json_response(body);
  response.status = status ? 200 : 400;
  return response;
}

// Graphs go and return with the cache, so their tag adds nothing.
MemoryKinds read_tags(Fields& fields) {
  const std::vector<std::string> tags = fields.texts("tags", kMaxTags, kMaxNameBytes);
  MemoryKinds kinds{.weights = tags.empty(), .cache = tags.empty()};
  for (const std::string& tag : tags) {
    kinds.weights |= tag == "weights";
    kinds.cache |= tag == "kv_cache";
    if (tag != "weights" && tag != "kv_cache" && tag != "cuda_graph") {
      fields.fail("tags", "may hold only weights, kv_cache and cuda_graph");
    }
  }
  return kinds;
}

}  // namespace

Result<HttpResponse> routes::update_weights(Call& call) {
  Fields& fields = call.fields;
  WeightUpdate update{.model_path = fields.required_text("model_path", kMaxPathBytes),
                      .version = fields.text("weight_version", kMaxNameBytes)};
  if (fields.optional_one_of("load_format", {"auto", "safetensors", "gguf", "dummy"}) == "dummy") {
    update.load_format = LoadFormat::kDummy;
  }
  if (fields.flag("abort_all_requests").value_or(false)) {
    update.on_accepted = [&call] { call.service.dispatcher.abort(std::nullopt); };
  }
  fields.refuse({"is_async", "keep_pause"});
  int paused_requests = 0;
  const Status status = change_weights(call, [&](LiveWeights& weights) -> Status {
    const Result<int> updated = weights.update(update);
    if (!updated) {
      return invalid("cannot update the weights from {}: {}", update.model_path,
                     updated.error().message);
    }
    paused_requests = *updated;
    return Ok{};
  });
  return answer(status, "Weights updated.",
                Json::object({{"num_paused_requests", paused_requests}}));
}

Result<HttpResponse> routes::update_weight_version(Call& call) {
  const std::string version = call.fields.required_text("new_version", kMaxNameBytes);
  const bool aborts = call.fields.flag("abort_all_requests").value_or(true);
  const Status status = change_weights(call, [&](LiveWeights& weights) {
    if (aborts) {
      call.service.dispatcher.abort(std::nullopt);
    }
    return weights.set_version(version);
  });
  return answer(status, "Weight version updated.", Json::object({{"new_version", version}}));
}

Result<HttpResponse> routes::check_weights(Call& call) {
  call.fields.optional_one_of("action", {"checksum"});
  Json body = Json::object();
  const Status status = change_weights(call, [&](LiveWeights& weights) -> Status {
    const Result<uint64_t> checksum = weights.checksum();
    if (!checksum) {
      return checksum.error();
    }
    body.set("checksum", format("{:016x}", *checksum));
    return Ok{};
  });
  return answer(status, "Weights hashed.", std::move(body));
}

Result<HttpResponse> routes::release_memory(Call& call) {
  const MemoryKinds kinds = read_tags(call.fields);
  return answer(change_weights(call, [&](LiveWeights& weights) { return weights.release(kinds); }),
                "Memory released.");
}

Result<HttpResponse> routes::resume_memory(Call& call) {
  const MemoryKinds kinds = read_tags(call.fields);
  return answer(change_weights(call, [&](LiveWeights& weights) { return weights.resume(kinds); }),
                "Memory resumed.");
}

}  // namespace sapwood
