// `sapwood serve`: a model behind HTTP.
#include "cli/commands.h"
#include "engine/engine.h"
#include "server/server.h"

namespace sapwood::cli {

void run_serve(const Settings& settings) {
  // The port comes first, so that a busy one fails before the weights load.
  const std::unique_ptr<Server> server = Server::bind(settings.server);
  const std::unique_ptr<Engine> engine = Engine::start(settings.engine);
  server->serve(*engine);
}

}  // namespace sapwood::cli
