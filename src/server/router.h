// Finds each request's route, and checks its method, its key and the server's state.
#pragma once

#include <atomic>

#include "server/api/routes.h"
#include "server/http/message.h"

namespace sapwood {

// Answers 503 before `open` and after `close`.
class Router final : public HttpHandler {
 public:
  explicit Router(const ServerOptions& options) : options_(options) {}

  void open(Service& service) { service_ = &service; }
  // Requests whose headers have arrived are still answered.
  void close() { is_closed_ = true; }

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  HttpResponse handle(const HttpRequest& request, const Wake& wake) override;
  HttpResponse refuse(int status, std::string_view message) override;

 private:
  std::optional<HttpResponse> answer_at_once(const HttpRequest& request);

  const ServerOptions& options_;
  std::atomic<Service*> service_ = nullptr;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace sapwood
