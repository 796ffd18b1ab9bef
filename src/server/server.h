// Serves an Engine over HTTP.
#pragma once

#include <memory>
#include <string>

#include "base/json.h"
#include "engine/engine.h"

namespace sapwood {

// Where the sampling settings that a chat request leaves unset come from.
enum class SamplingDefaults { kModel, kOpenAi };

// Where the images of requests may come from.
struct MediaOptions {
  int max_images = 256;
  int max_megabytes = 32;
  double timeout_seconds = 15;
  std::string allowed_networks;  // separated by commas
  std::string allowed_folder;
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 30000;               // 0: any free port
  std::string served_model_name;  // empty: the model's path
  std::string api_key;            // empty: none is asked for
  std::string admin_api_key;
  int stream_interval = 1;                    // tokens between the events of a stream
  bool incremental_streaming_output = false;  // /generate streams deltas, not all so far
  bool allow_auto_truncate = false;           // cut a prompt that is too long, not refuse it
  bool log_requests = false;
  bool enable_metrics = false;
  double watchdog_seconds = 300;  // 0: off
  std::string file_storage_path;  // empty: a temporary folder
  SamplingDefaults sampling_defaults = SamplingDefaults::kModel;
  Json default_chat_template_kwargs = Json::object();
  std::string tool_call_parser;  // empty or "auto": chosen from the chat template
  std::string reasoning_parser;  // likewise
  MediaOptions media{};
  Json flags = Json::object();  // every resolved flag in snake_case, for /server_info
};

class Server {
 public:
  // Listens at once, so that a busy port or storage folder fails before the model loads, and
  // answers 503 until `serve`. Throws a StartupError.
  static std::unique_ptr<Server> bind(ServerOptions options);

  virtual ~Server() = default;

  // Logs the address and serves until SIGTERM or SIGINT. Then refuses new requests, and returns
  // when the open ones have ended. A second signal aborts them. Call it once.
  virtual void serve(Engine& engine) = 0;
};

}  // namespace sapwood
