// `sapwood serve`: a model behind HTTP, or a part of one that another process serves.
#include <unistd.h>

#include <csignal>
#include <optional>
#include <string_view>

#include "cli/commands.h"
#include "engine/engine.h"
#include "engine/hosts/hosts.h"
#include "server/server.h"
#include "server/standby.h"

namespace sapwood::cli {
namespace {

// All hosts often get a signal together, and the first needs the others to finish its requests.
void outlast_one_signal() {
  struct sigaction action{};
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  action.sa_handler = [](int /*signal*/) {
    constexpr std::string_view kNotice =
        "sapwood: stopping when node 0 does; a second signal ends all nodes at once\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNotice.data(), kNotice.size());
  };
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);
}

// mpirun gives every process the same port, and watches them itself.
void follow_first_host(const EngineOptions& options, const ServerOptions& server) {
  std::signal(SIGPIPE, SIG_IGN);  // the reader of the log may leave
  std::optional<Standby> standby;
  if (!options.mesh.hosts.by_mpi) {
    standby.emplace(server.host, server.port);
  }
  Hosts::join(options)->follow([&] {
    outlast_one_signal();
    if (standby) {
      standby->report_health();
    }
  });
}

}  // namespace

void run_serve(const Settings& settings) {
  EngineOptions options = settings.engine;
  options.mesh.hosts = find_hosts(options.mesh.hosts);
  options.tiers.peer.host = settings.server.host;
  options.tiers.peer.secret =
      settings.server.api_key.empty() ? settings.server.admin_api_key : settings.server.api_key;
  if (options.mesh.hosts.index > 0) {
    follow_first_host(options, settings.server);
    return;
  }
  ServerOptions http = settings.server;
  http.flags.set("nnodes", options.mesh.hosts.hosts);
  // The port comes first, so that a busy one fails before the weights load.
  const std::unique_ptr<Server> server = Server::bind(std::move(http));
  const std::unique_ptr<Hosts> hosts =
      options.mesh.hosts.hosts > 1 ? Hosts::join(options) : nullptr;
  const std::unique_ptr<Engine> engine = hosts ? hosts->lead() : Engine::start(options);
  server->serve(*engine);
}

}  // namespace sapwood::cli
