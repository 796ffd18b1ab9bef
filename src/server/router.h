// Finds each request's route, and checks its method, its key and the server's state.
#pragma once

#include <atomic>

#include "server/api/routes.h"
#include "server/http/message.h"

namespace sapwood {

// Runs the request's route, with no check of who asks.
HttpResponse answer(Service& service, const HttpRequest& request, const Wake& wake);

// Answers 503 before `open` and after `close`.
class Router final : public HttpHandler {
 public:
  explicit Router(const ServerOptions& options) : options_(options) {}

  void open(Service& service) { service_ = &service; }
  // Requests whose headers have arrived are still answered.
  void close() { is_closed_ = true; }

  size_t max_body_bytes(const HttpRequest& request) const override;
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  HttpResponse handle(const HttpRequest& request, const Wake& wake) override;
  HttpResponse refuse(int status, std::string_view message) override;

 private:
  std::optional<HttpResponse> answer_at_once(const HttpRequest& request);
  // Counts the response, and puts it in the form that its client expects.
  HttpResponse send_off(const HttpRequest& request, HttpResponse response);

  const ServerOptions& options_;
  std::atomic<Service*> service_ = nullptr;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace sapwood
