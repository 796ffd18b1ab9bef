// HTTP requests to the hub, over libcurl.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/settings.h"

namespace sapwood::hub {

// The hub refused, or could not be reached.
class HubError : public StartupError {
 public:
  HubError(std::string_view message, bool may_pass)
      : StartupError("{}", message), may_pass_(may_pass) {}

  bool may_pass() const { return may_pass_; }  // whether trying again makes sense

 private:
  bool may_pass_;
};

struct HttpRequest {
  std::string url;
  int64_t first_byte = 0;  // a server that honours it answers 206
  int timeout_seconds = 0;
  std::function<void(std::string_view)> receive;  // a successful body; if unset, HEAD is sent
};

// Makes one request at a time, and keeps its connections open between them.
class HttpClient {
 public:
  // A request that is running when `stop` is requested throws.
  explicit HttpClient(const Settings& settings, std::stop_token stop = {});

  // Sends one request, and throws a HubError unless a whole reply arrives, of whatever status. The
  // token goes along only to the endpoint's own scheme, host and port, wherever a URL came from.
  void send(const HttpRequest& request);

  // Of the latest reply, as soon as its body starts.
  int status() const;
  std::string header(const char* name) const;  // empty if absent
  std::string redirect_url() const;            // empty unless it redirects

 private:
  struct HandleCloser {
    void operator()(void* handle) const;
  };

  static size_t on_body(char* data, size_t size, size_t count, void* self);
  static int on_progress(void* self, int64_t, int64_t, int64_t, int64_t);

  const Settings& settings_;
  std::stop_token stop_;
  std::unique_ptr<void, HandleCloser> handle_;
  const HttpRequest* request_ = nullptr;
  std::exception_ptr receive_error_;  // an exception cannot pass through libcurl
};

// Sets them on a handle of libcurl.
void trust(void* curl, const Certificates& certificates);

// Percent-encodes all but unreserved characters and those in `kept`.
std::string escape_url(std::string_view text, std::string_view kept = "");

}  // namespace sapwood::hub
