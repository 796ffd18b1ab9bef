// The HTTP side of a process that only computes for another: it answers health checks.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/http/listener.h"

namespace sapwood {

class Standby final : private HttpHandler {
 public:
  // Throws a StartupError.
  Standby(const std::string& host, int port) : listener_(HttpListener::start(host, port, *this)) {}

  // Until then, the answer is 503.
  void report_health() { is_healthy_ = true; }

 private:
  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  HttpResponse handle(const HttpRequest& request, const Wake& wake) override;
  HttpResponse refuse(int status, std::string_view message) override;

  std::atomic<bool> is_healthy_ = false;
  std::unique_ptr<HttpListener> listener_;
};

}  // namespace sapwood
