// Requests and responses as the routes see them, free of any networking library.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace sapwood {

inline constexpr size_t kMaxBodyBytes = 64 << 20;  // unless the handler allows more

inline constexpr std::string_view kOutOfMemory =
    "the server has too little memory for this request";

class PendingImages;

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  std::string method;
  std::string path;  // percent-decoded
  std::string query;
  HttpHeaders headers;  // names in lower case
  std::string body;
  bool from_loopback = false;
  bool is_batch_line = false;  // made by this process, from a line of a batch
  // What one handling has begun to load, for the next.
  mutable std::shared_ptr<PendingImages> images{};

  // Both are empty if absent.
  std::string_view header(std::string_view name) const;
  std::string parameter(std::string_view name) const;
};

// A body that is still being made. After a wake, its connection pulls from it as soon as the client
// has taken everything so far, so nothing piles up for a client that is slow. A connection destroys
// its source when the client leaves.
class BodySource {
 public:
  virtual ~BodySource() = default;

  // Whether `produce` would hold up the other connections, and so should run on a worker.
  virtual bool has_heavy_work() const = 0;

  // Appends what is ready, which may be nothing. Returns true once the body is complete.
  virtual bool produce(std::string& out) = 0;

  // Replaces the status of a reply that is not streamed, once its body is complete.
  virtual int status() const { return 200; }

  // If so, the connection is closed, which is the only way to tell a client that has the headers.
  virtual bool has_failed() const { return false; }
};

// The source of a postponed response. It has no body, and lives for as long as the client waits.
class WaitingSource : public BodySource {
 public:
  bool has_heavy_work() const final { return false; }
  bool produce(std::string& /*out*/) final { return false; }
};

// Tells a connection that its source has more. Any thread may call it while the source lives.
using Wake = std::function<void()>;

struct HttpResponse {
  int status = 200;
  HttpHeaders headers;
  std::string body;
  std::unique_ptr<BodySource> source;  // in place of `body`
  bool streamed = false;               // send the source's pieces as they come, not once it ends
  bool postponed = false;              // send nothing, and handle the request again after a wake
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  virtual size_t max_body_bytes(const HttpRequest& /*headers*/) const { return kMaxBodyBytes; }

  // Sees each request before its body is read, and may answer it. Runs on the I/O thread.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;

  // Answers the others. Runs on a worker.
  virtual HttpResponse handle(const HttpRequest& request, const Wake& wake) = 0;

  // Words a failure that the transport has met.
  virtual HttpResponse refuse(int status, std::string_view message) = 0;
};

std::string percent_decode(std::string_view text);
std::string to_lower(std::string_view text);

}  // namespace sapwood
