// The routes, and what each is given. router.cpp maps paths to them.
#pragma once

#include <cstdint>

#include "base/error.h"
#include "base/json.h"
#include "engine/engine.h"
#include "server/api/chat_format.h"
#include "server/api/response_store.h"
#include "server/dispatcher.h"
#include "server/fields.h"
#include "server/http/message.h"
#include "server/server.h"

namespace sapwood {

// What exists once the model is loaded.
struct Service {
  const ServerOptions& options;
  Engine& engine;
  std::string model_name;
  int64_t started_unix_seconds = 0;
  Dispatcher dispatcher{engine, options};
  ChatFormat chat_format{engine, options};
  ResponseStore responses{};
};

struct Call {
  Service& service;
  const HttpRequest& request;
  const Wake& wake;
  Json& body;     // an object, if the route takes one
  Fields fields;  // of `body`

  const ModelInfo& model() const { return service.engine.info(); }
  const Tokenizer* tokenizer() const { return service.engine.tokenizer(); }

  // Starts the job, unless a field has been found wrong.
  Result<HttpResponse> start(Job job, std::unique_ptr<ReplyWriter> writer) {
    if (fields.failed()) {
      return fields.error();
    }
    return service.dispatcher.start(std::move(job), std::move(writer), wake);
  }
};

namespace routes {

Result<HttpResponse> chat_completions(Call& call);  // chat.cpp
Result<HttpResponse> completions(Call& call);       // completions.cpp
Result<HttpResponse> generate(Call& call);          // generate.cpp

// responses.cpp
Result<HttpResponse> create_response(Call& call);
Result<HttpResponse> stored_response(Call& call);

// messages.cpp
Result<HttpResponse> create_message(Call& call);
Result<HttpResponse> count_message_tokens(Call& call);

// tokenize.cpp
Result<HttpResponse> tokenize(Call& call);
Result<HttpResponse> detokenize(Call& call);

// status.cpp
Result<HttpResponse> health(Call& call);
Result<HttpResponse> health_generate(Call& call);
Result<HttpResponse> list_models(Call& call);
Result<HttpResponse> retrieve_model(Call& call);
Result<HttpResponse> model_info(Call& call);
Result<HttpResponse> server_info(Call& call);
Result<HttpResponse> loads(Call& call);

// control.cpp
Result<HttpResponse> flush_cache(Call& call);
Result<HttpResponse> abort_request(Call& call);

}  // namespace routes
}  // namespace sapwood
