#include "server/http/wire.h"

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <array>
#include <charconv>

#include "base/strings.h"

namespace sapwood {
namespace {

namespace http = boost::beast::http;

std::string_view view(boost::beast::string_view text) {
  return {text.data(), text.size()};
}

void append_header(std::string& out, std::string_view name, std::string_view value) {
  out.append(name).append(": ").append(value).append("\r\n");
}

}  // namespace

struct RequestReader::Parser : http::request_parser<http::string_body> {};

RequestReader::RequestReader() : parser_(std::make_unique<Parser>()) {
  parser_->header_limit(kMaxHeaderBytes);
  parser_->body_limit(boost::none);
}

RequestReader::~RequestReader() = default;

RequestReader::Event RequestReader::read(std::string& input) {
  const bool had_headers = parser_->is_header_done();
  boost::beast::error_code error;
  if (!parser_->is_done() && !input.empty()) {
    const size_t used = parser_->put(boost::asio::buffer(input), error);
    input.erase(0, used);
    header_bytes_ += had_headers ? 0 : used;
  }
  // Beast limits the header bytes of each call, not their sum, and no chunk header or trailer.
  const bool needs_more = error == http::error::need_more;
  if (error == http::error::header_limit || header_bytes_ > kMaxHeaderBytes ||
      (needs_more && input.size() >= kMaxHeaderBytes)) {
    return fail(431, format("the headers are larger than {}", format_bytes(kMaxHeaderBytes)));
  }
  if (error == http::error::body_limit) {
    return fail_for_size();
  }
  if (error && !needs_more) {
    return fail(400, sapwood::format("malformed HTTP request: {}", error.message()));
  }
  if (!had_headers && parser_->is_header_done()) {
    return finish_headers();
  }
  if (!parser_->is_done()) {
    return Event::kNeedMore;
  }
  request_.body = std::move(parser_->get().body());
  return Event::kComplete;
}

RequestReader::Event RequestReader::finish_headers() {
  const auto& message = parser_->get();
  const std::string_view target = view(message.target());
  const size_t mark = target.find('?');
  request_.method = view(message.method_string());
  request_.path = percent_decode(target.substr(0, mark));
  request_.query = mark == std::string_view::npos ? "" : target.substr(mark + 1);
  for (const auto& field : message) {
    request_.headers.emplace_back(to_lower(view(field.name_string())), view(field.value()));
  }
  // The length of such a body is unknown, so its bytes would be taken for the next request.
  if (!request_.header("transfer-encoding").empty() && !parser_->chunked()) {
    return fail(400, "the only transfer encoding supported is chunked");
  }
  parser_->eager(true);
  return Event::kHeaders;
}

RequestReader::Event RequestReader::fail(int status, std::string message) {
  failure_ = {status, std::move(message)};
  return Event::kFailed;
}

RequestReader::Event RequestReader::fail_for_size() {
  return fail(413, format("the body is larger than {}", format_bytes(max_body_bytes_)));
}

bool RequestReader::limit_body(size_t max_bytes) {
  max_body_bytes_ = max_bytes;
  parser_->body_limit(max_bytes);  // from here on, Beast checks only a chunked body
  if (parser_->content_length().value_or(0) > max_bytes) {
    fail_for_size();
    return false;
  }
  return true;
}

ReplyFraming RequestReader::framing() const {
  const bool is_modern = parser_->get().version() >= 11;
  return {.keep_alive = is_modern && parser_->keep_alive(),
          .chunks_allowed = is_modern,
          .head_only = request_.method == "HEAD"};
}

bool RequestReader::has_unread_body() const {
  return !parser_->is_done();
}

bool RequestReader::expects_continue() const {
  return has_unread_body() && parser_->get().version() >= 11 &&
         to_lower(request_.header("expect")) == "100-continue";
}

void append_response(std::string& out, const HttpResponse& response, ReplyFraming framing) {
  const auto reason = http::obsolete_reason(static_cast<http::status>(response.status));
  out += sapwood::format("HTTP/1.1 {} {}\r\n", response.status, view(reason));
  for (const auto& [name, value] : response.headers) {
    append_header(out, name, value);
  }
  if (!framing.keep_alive) {
    append_header(out, "Connection", "close");
  }
  if (!response.streamed) {
    append_header(out, "Content-Length", std::to_string(response.body.size()));
  } else if (framing.chunks_allowed) {
    append_header(out, "Transfer-Encoding", "chunked");
  }
  out += "\r\n";
  if (!framing.head_only) {
    out += response.body;
  }
}

void append_stream_piece(std::string& out, std::string_view piece, bool is_last,
                         ReplyFraming framing) {
  if (!framing.chunks_allowed) {
    out += piece;
    return;
  }
  if (!piece.empty()) {
    std::array<char, 16> digits{};
    out.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), piece.size(), 16).ptr);
    out.append("\r\n").append(piece).append("\r\n");
  }
  if (is_last) {
    out += "0\r\n\r\n";
  }
}

}  // namespace sapwood
