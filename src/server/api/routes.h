// The routes, and what each is given. route_table.cpp maps paths to them.
#pragma once

#include <cstdint>
#include <ctime>

#include "base/error.h"
#include "base/json.h"
#include "engine/engine.h"
#include "server/api/background.h"
#include "server/api/chat_format.h"
#include "server/api/response_store.h"
#include "server/api/rooms.h"
#include "server/dispatcher.h"
#include "server/fields.h"
#include "server/http/message.h"
#include "server/profiler.h"
#include "server/server.h"

namespace sapwood {

class BatchQueue;
class ImageLoader;

// Null if the model takes only text.
std::shared_ptr<ImageLoader> open_image_loader(const MediaOptions& options, const ModelInfo& model);

// What exists once the model is loaded.
struct Service {
  const ServerOptions& options;
  Engine& engine;
  std::string model_name =
      options.served_model_name.empty() ? engine.info().model_path : options.served_model_name;
  int64_t started_unix_seconds = std::time(nullptr);
  Dispatcher dispatcher{engine, options};
  ChatFormat chat_format{engine, options};
  ResponseStore responses{};
  BackgroundJobs background{dispatcher};
  std::shared_ptr<ImageLoader> images = open_image_loader(options.media, engine.info());
  Handoff role = engine.load().role;
  Profiler profiler{};
  BatchQueue* batches = nullptr;  // null unless there is a server
};

struct Call {
  Service& service;
  const HttpRequest& request;
  const Wake& wake;
  Json& body;                // an object, if the route takes one
  Fields fields;             // of `body`
  std::string_view path_id;  // what stands for the braces in the route's path
  // If set, it replaces the route's answer, and the request is handled again after a wake.
  std::unique_ptr<BodySource> postponement{};

  const ModelInfo& model() const { return service.engine.info(); }
  const Tokenizer* tokenizer() const { return service.engine.tokenizer(); }

  // Starts the job, unless a field has been found wrong.
  Result<HttpResponse> start(Job job, std::unique_ptr<ReplyWriter> writer) {
    read_rooms(fields, service.role, job);
    if (fields.failed()) {
      return fields.error();
    }
    return service.dispatcher.start(std::move(job), std::move(writer), wake,
                                    request.is_batch_line ? Lane::kBatch : Lane::kInteractive);
  }
};

namespace routes {

Result<HttpResponse> chat_completions(Call& call);  // chat.cpp
Result<HttpResponse> completions(Call& call);       // completions.cpp
Result<HttpResponse> generate(Call& call);          // generate.cpp

// responses.cpp
Result<HttpResponse> create_response(Call& call);
Result<HttpResponse> stored_response(Call& call);
Result<HttpResponse> cancel_response(Call& call);

// messages.cpp
Result<HttpResponse> create_message(Call& call);
Result<HttpResponse> count_message_tokens(Call& call);

// embeddings.cpp
Result<HttpResponse> embeddings(Call& call);
Result<HttpResponse> encode(Call& call);
Result<HttpResponse> classify(Call& call);

// scores.cpp
Result<HttpResponse> rerank(Call& call);
Result<HttpResponse> score(Call& call);

// tokenize.cpp
Result<HttpResponse> tokenize(Call& call);
Result<HttpResponse> detokenize(Call& call);

// files.cpp
Result<HttpResponse> upload_file(Call& call);
Result<HttpResponse> list_files(Call& call);
Result<HttpResponse> retrieve_file(Call& call);
Result<HttpResponse> file_content(Call& call);
Result<HttpResponse> delete_file(Call& call);

// batches.cpp
Result<HttpResponse> create_batch(Call& call);
Result<HttpResponse> list_batches(Call& call);
Result<HttpResponse> retrieve_batch(Call& call);
Result<HttpResponse> cancel_batch(Call& call);

// status.cpp
Result<HttpResponse> health(Call& call);
Result<HttpResponse> health_generate(Call& call);
Result<HttpResponse> list_models(Call& call);
Result<HttpResponse> retrieve_model(Call& call);
Result<HttpResponse> model_info(Call& call);
Result<HttpResponse> server_info(Call& call);
Result<HttpResponse> loads(Call& call);
Result<HttpResponse> get_load(Call& call);
Result<HttpResponse> metrics(Call& call);

Result<HttpResponse> openapi(Call& call);  // openapi.cpp

// page.cpp
Result<HttpResponse> page(Call& call);
Result<HttpResponse> page_file(Call& call);

// storage.cpp
Result<HttpResponse> describe_storage(Call& call);
Result<HttpResponse> attach_storage(Call& call);
Result<HttpResponse> detach_storage(Call& call);
Result<HttpResponse> clear_storage(Call& call);

// adapters.cpp
Result<HttpResponse> load_adapter(Call& call);
Result<HttpResponse> unload_adapter(Call& call);

// weights.cpp
Result<HttpResponse> update_weights(Call& call);
Result<HttpResponse> update_weight_version(Call& call);
Result<HttpResponse> release_memory(Call& call);
Result<HttpResponse> resume_memory(Call& call);
Result<HttpResponse> check_weights(Call& call);

// profile.cpp
Result<HttpResponse> start_profile(Call& call);
Result<HttpResponse> stop_profile(Call& call);

// control.cpp
Result<HttpResponse> flush_cache(Call& call);
Result<HttpResponse> abort_request(Call& call);
Result<HttpResponse> pause_generation(Call& call);
Result<HttpResponse> continue_generation(Call& call);

}  // namespace routes
}  // namespace sapwood
