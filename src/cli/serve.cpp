// `sapwood serve`: a model behind HTTP.
#include "cli/commands.h"
#include "engine/engine.h"
#include "server/server.h"

namespace sapwood::cli {

void run_serve(const Settings& settings) {
  // The port comes first, so that a busy one fails before the weights load.
  const std::unique_ptr<Server> server = Server::bind(settings.server);
  EngineOptions options = settings.engine;
  options.tiers.peer.host = settings.server.host;
  options.tiers.peer.secret =
      settings.server.api_key.empty() ? settings.server.admin_api_key : settings.server.api_key;
  const std::unique_ptr<Engine> engine = Engine::start(options);
  server->serve(*engine);
}

}  // namespace sapwood::cli
