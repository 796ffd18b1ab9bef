// Also the routes that load and unload adapters.
#include "server/api/adapters.h"

#include "engine/adapter_library.h"
#include "server/api/settings.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr std::string_view kNotEnabled = "the server was started without --enable-lora";

// Any other name gets the model itself, so a colon means nothing to a server with no adapters.
std::optional<std::string_view> adapter_in(const Call& call, std::string_view model) {
  const std::string& served = call.service.model_name;
  if (model.starts_with(served + ":")) {
    return model.substr(served.size() + 1);
  }
  const AdapterLibrary* library = call.service.engine.adapters();
  if (library == nullptr || model == served) {
    return std::nullopt;
  }
  if (library->has(model)) {
    return model;
  }
  const size_t colon = model.find(':');
  return colon == std::string_view::npos ? std::nullopt : std::optional(model.substr(colon + 1));
}

HttpResponse answer(Call& call, const std::function<Status(AdapterLibrary&)>& change) {
  AdapterLibrary* library = call.service.engine.adapters();
  const Status status = call.fields.failed() ? Status(call.fields.error())
                        : library == nullptr ? Status(invalid("{}", kNotEnabled))
                                             : change(*library);
  Json loaded = Json::object();
  if (library != nullptr) {
    for (const AdapterSource& source : library->list()) {
      loaded.set(source.name, source.path);
    }
  }
  HttpResponse response =
      json_response(Json::object({{"success", static_cast<bool>(status)},
                                  {"error_message", status ? "" : status.error().message},
                                  {"loaded_adapters", loaded}}));
  response.status = status ? 200 : 400;
  return response;
}

}  // namespace

void read_adapter(Call& call, Fields& fields, Generation& generation, std::string_view model) {
  const std::string path = fields.text("lora_path", kMaxNameBytes).value_or("");
  const std::optional<std::string_view> named = adapter_in(call, model);
  if (fields.failed() || (!named && path.empty())) {
    return;
  }
  const std::string_view field = named ? "model" : "lora_path";
  AdapterLibrary* library = call.service.engine.adapters();
  if (library == nullptr) {
    fields.fail(field, format("names a LoRA adapter, which is not supported: {}", kNotEnabled));
  } else if (auto adapter = library->find(named.value_or(path))) {
    generation.adapter = *std::move(adapter);
    generation.request.adapter_identity = generation.adapter->identity;
  } else {
    fields.fail(field, format("cannot be served: {}", adapter.error().message));
  }
}

Result<HttpResponse> routes::load_adapter(Call& call) {
  const AdapterSource source{call.fields.required_text("lora_name", kMaxNameBytes),
                             call.fields.required_text("lora_path", kMaxPathBytes),
                             call.fields.flag("pinned").value_or(false)};
  return answer(call, [&](AdapterLibrary& library) { return library.load(source); });
}

Result<HttpResponse> routes::unload_adapter(Call& call) {
  const std::string name = call.fields.required_text("lora_name", kMaxNameBytes);
  return answer(call, [&](AdapterLibrary& library) { return library.unload(name); });
}

}  // namespace sapwood
