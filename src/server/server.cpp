#include "server/server.h"

#include <semaphore.h>

#include <cerrno>
#include <csignal>
#include <ctime>

#include "base/log.h"
#include "server/batch/queue.h"
#include "server/http/listener.h"
#include "server/image_loader.h"
#include "server/router.h"
#include "server/watchdog.h"

namespace sapwood {
namespace {

constexpr int kAbortGraceSeconds = 2;  // for clients to receive the end of an aborted reply

// Rung by SIGTERM and SIGINT for as long as it lives. One exists at a time.
class StopBell {
 public:
  StopBell() {
    sem_init(&rings, /*pshared=*/0, /*value=*/0);
    handle_signals([](int /*signal*/) { ring(); });
  }
  ~StopBell() { handle_signals(SIG_DFL); }

  // Posting to a semaphore is one of the few things that a signal handler may do.
  static void ring() { sem_post(&rings); }

  void wait() const {
    while (sem_wait(&rings) != 0 && errno == EINTR) {
    }
  }

  void wait_for(int seconds) const {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    sem_timedwait(&rings, &deadline);
  }

 private:
  static void handle_signals(void (*handler)(int)) {
    std::signal(SIGTERM, handler);
    std::signal(SIGINT, handler);
  }

  static inline sem_t rings;
};

class HttpServer final : public Server {
 public:
  explicit HttpServer(ServerOptions options)
      : options_(std::move(options)),
        storage_(options_.file_storage_path),
        router_(options_),
        listener_(HttpListener::start(options_.host, options_.port, router_)) {
    options_.port = listener_->port();
  }

  void serve(Engine& engine) override {
    Service service{.options = options_, .engine = engine};
    const Watchdog watchdog(engine, service.dispatcher.metrics(), options_.watchdog_seconds);
    BatchQueue batches(service, storage_);
    service.batches = &batches;
    const StopBell bell;
    router_.open(service);
    log_info("serving {} at {}", service.model_name, url());

    bell.wait();
    log_info("stopping when the open requests have ended; a second signal aborts them");
    router_.close();
    batches.stop();
    service.dispatcher.resume();
    std::atomic<bool> is_drained = false;
    listener_->when_idle([&] {
      is_drained = true;
      StopBell::ring();
    });

    bell.wait();
    if (!is_drained) {
      log_warning("aborting the open requests");
      service.dispatcher.abort(std::nullopt);
      bell.wait_for(kAbortGraceSeconds);
    }
    stopping_limit_ = limit_stopping(options_.watchdog_seconds);
    listener_.reset();
  }

 private:
  std::string url() const {
    const bool is_ipv6 = options_.host.find(':') != std::string::npos;
    const std::string host = is_ipv6 ? sapwood::format("[{}]", options_.host) : options_.host;
    return sapwood::format("http://{}:{}", host, options_.port);
  }

  ServerOptions options_;
  Storage storage_;
  Router router_;
  std::unique_ptr<HttpListener> listener_;
  std::jthread stopping_limit_;  // outlives the engine, as the server does
};

}  // namespace

std::unique_ptr<Server> Server::bind(ServerOptions options) {
  // A wrong name should fail before the model loads.
  ReplyFormat::choose(options.tool_call_parser, options.reasoning_parser, nullptr);
  read_source_rules(options.media);
  std::signal(SIGPIPE, SIG_IGN);  // the reader of the log may leave
  return std::make_unique<HttpServer>(std::move(options));
}

}  // namespace sapwood
