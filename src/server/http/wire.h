// HTTP/1.1 as bytes: reads requests and frames responses. Knows no sockets.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/http/message.h"

namespace sapwood {

inline constexpr size_t kMaxHeaderBytes = 32 << 10;

// What a request says about how its response is to be sent.
struct ReplyFraming {
  bool keep_alive = false;
  bool chunks_allowed = true;  // HTTP/1.0 ends a stream by closing
  bool head_only = false;
};

// Reads one request.
class RequestReader {
 public:
  enum class Event { kNeedMore, kHeaders, kComplete, kFailed };

  struct Failure {
    int status = 400;
    std::string message;
  };

  RequestReader();
  ~RequestReader();

  // Takes bytes off the front of `input`, up to the next event. kHeaders precedes kComplete.
  Event read(std::string& input);

  HttpRequest& request() { return request_; }
  const Failure& failure() const { return failure_; }

  // Due at kHeaders. Fails if the body is already known to be larger.
  bool limit_body(size_t max_bytes);

  // Valid from kHeaders on.
  ReplyFraming framing() const;
  bool has_unread_body() const;
  bool expects_continue() const;

 private:
  struct Parser;

  Event finish_headers();
  Event fail(int status, std::string message);
  Event fail_for_size();

  std::unique_ptr<Parser> parser_;
  size_t header_bytes_ = 0;
  size_t max_body_bytes_ = 0;
  HttpRequest request_;
  Failure failure_;
};

inline constexpr std::string_view kContinueResponse = "HTTP/1.1 100 Continue\r\n\r\n";

// The status line, the headers and, unless the response is streamed, its body.
void append_response(std::string& out, const HttpResponse& response, ReplyFraming framing);

void append_stream_piece(std::string& out, std::string_view piece, bool is_last,
                         ReplyFraming framing);

}  // namespace sapwood
