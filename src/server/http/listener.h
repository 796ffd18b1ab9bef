// Accepts connections and carries their requests to a handler. One thread does all the I/O, and
// a pool of workers does whatever could hold that thread up.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "server/http/message.h"

namespace sapwood {

// None of these limits how long a reply may take.
struct HttpTimeouts {
  std::chrono::milliseconds idle = std::chrono::minutes(10);     // between requests
  std::chrono::milliseconds headers = std::chrono::seconds(30);  // from their first byte
  std::chrono::milliseconds stall = std::chrono::seconds(60);    // a body, either way, stands still
  std::chrono::milliseconds linger = std::chrono::seconds(5);    // to read a last response
};

class HttpListener {
 public:
  // `handler` must outlive the listener. Throws a StartupError.
  static std::unique_ptr<HttpListener> start(const std::string& host, int port,
                                             HttpHandler& handler, HttpTimeouts timeouts = {});

  // Closes every connection. No body source outlives this.
  virtual ~HttpListener() = default;

  virtual int port() const = 0;

  // Calls back, on the I/O thread, the next time that no request is being answered.
  virtual void when_idle(std::function<void()> callback) = 0;
};

}  // namespace sapwood
