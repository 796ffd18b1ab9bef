#include "server/responses.h"

namespace sapwood {
namespace {

std::string_view error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    default:
      return status < 500 ? "invalid_request_error" : "server_error";
  }
}

int http_status(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalid:
      return 400;
    case ErrorKind::kNotFound:
      return 404;
    case ErrorKind::kUnavailable:
      return 503;
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace

HttpResponse text_response(std::string text) {
  return {.headers = {{"Content-Type", "text/plain; charset=utf-8"}}, .body = std::move(text)};
}

HttpResponse json_response(const Json& document) {
  return {.headers = {{"Content-Type", "application/json"}}, .body = document.dump()};
}

HttpResponse error_response(int status, std::string_view message, std::string_view param) {
  const Json details = Json::object({{"message", message},
                                     {"type", error_type(status)},
                                     {"param", param.empty() ? Json() : Json(param)},
                                     {"code", status}});
  Json document = details;
  document.set("object", "error");
  document.set("error", details);
  HttpResponse response = json_response(document);
  response.status = status;
  return response;
}

HttpResponse error_response(const Error& error) {
  return error_response(http_status(error.kind), error.message, error.param);
}

void reword_for_anthropic(HttpResponse& response) {
  Json error = (*Json::parse(response.body))["error"];
  if (response.status >= 500) {
    error.set("type", response.status == 503 ? "overloaded_error" : "api_error");
  }
  response.body = Json::object({{"type", "error"}, {"error", error}}).dump();
}

}  // namespace sapwood
