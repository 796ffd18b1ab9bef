#include "server/router.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "server/responses.h"
#include "server/route_table.h"

namespace sapwood {
namespace {

// Fields are found by a scan, once for each prompt of a batch.
constexpr size_t kMaxBodyFields = 256;
constexpr size_t kMaxUploadBytes = 256 << 20;

const Route* find_route(const HttpRequest& request) {
  const auto found = std::ranges::find_if(route_table(), [&](const Route& route) {
    return route.match(request.path) && route.allows(request.method);
  });
  return found == route_table().end() ? nullptr : &*found;
}

// Pages from any origin may use the API. Keys and the admin rule are what guard it.
HttpResponse allow_any_origin(HttpResponse response) {
  response.headers.emplace_back("Access-Control-Allow-Origin", "*");
  return response;
}

HttpResponse preflight(const std::string& methods, const HttpRequest& request) {
  HttpResponse response;
  response.headers.emplace_back("Access-Control-Allow-Methods", methods);
  response.headers.emplace_back("Access-Control-Allow-Headers",
                                request.header("access-control-request-headers"));
  response.headers.emplace_back("Access-Control-Max-Age", "600");
  return response;
}

HttpResponse answer_without_route(const HttpRequest& request) {
  std::vector<std::string> lists;
  for (const Route& route : route_table()) {
    if (route.match(request.path)) {
      lists.emplace_back(route.methods);
    }
  }
  if (lists.empty()) {
    return error_response(404, sapwood::format("there is no route {}", request.path));
  }
  const std::string methods = join(lists, ", ");
  if (request.method == "OPTIONS") {
    return preflight(methods, request);
  }
  HttpResponse response =
      error_response(405, sapwood::format("{} takes only {}", request.path, methods));
  response.headers.emplace_back("Allow", methods);
  return response;
}

HttpResponse run(const Route& route, Service& service, const HttpRequest& request,
                 const Wake& wake) {
  const bool has_json =
      route.work == Work::kJson || (route.work == Work::kOptionalJson && !request.body.empty());
  Result<Json> body = has_json ? Json::parse(request.body) : Json::object();
  if (!body) {
    return error_response(body.error());
  }
  if (!body->is_object()) {
    return error_response(invalid("the body must be a JSON object, not {}", body->kind()));
  }
  if (body->as_object().size() > kMaxBodyFields) {
    return error_response(invalid("the body may have at most {} fields", kMaxBodyFields));
  }
  std::optional<Error> field_error;
  Call call{service, request, wake, *body, Fields(*body, field_error), *route.match(request.path)};
  Result<HttpResponse> response = route.answer(call);
  if (call.postponement) {
    return {.source = std::move(call.postponement), .postponed = true};
  }
  return response ? std::move(*response) : error_response(response.error());
}

// What the machine has run out of is named. Any other cause may hold a path, and is only logged.
HttpResponse explain(const std::exception& failure) {
  const auto* of_system = dynamic_cast<const std::system_error*>(&failure);
  const std::error_code code = of_system != nullptr ? of_system->code() : std::error_code();
  using enum std::errc;
  if (code == no_space_on_device || code == file_too_large || code == std::errc{EDQUOT}) {
    return error_response(507, sapwood::format("the server cannot store this: {}", code.message()));
  }
  if (code == too_many_files_open || code == too_many_files_open_in_system) {
    return error_response(503,
                          sapwood::format("the server cannot open a file: {}", code.message()));
  }
  if (dynamic_cast<const std::bad_alloc*>(&failure) != nullptr) {
    return error_response(503, kOutOfMemory);
  }
  return error_response(500, "the server failed to handle this request; its log says why");
}

}  // namespace

HttpResponse answer(Service& service, const HttpRequest& request, const Wake& wake) {
  const Route* route = find_route(request);
  try {
    return route != nullptr ? run(*route, service, request, wake) : answer_without_route(request);
  } catch (const std::exception& error) {
    log_error("{} failed: {}", request.path, error.what());
    return explain(error);
  }
}

size_t Router::max_body_bytes(const HttpRequest& request) const {
  const Route* route = find_route(request);
  return route != nullptr && route->work == Work::kUpload ? kMaxUploadBytes : kMaxBodyBytes;
}

std::optional<HttpResponse> Router::screen(const HttpRequest& request) {
  std::optional<HttpResponse> response = answer_at_once(request);
  return response ? std::optional(send_off(request, std::move(*response))) : std::nullopt;
}

HttpResponse Router::handle(const HttpRequest& request, const Wake& wake) {
  return send_off(request, answer(*service_, request, wake));
}

HttpResponse Router::refuse(int status, std::string_view message) {
  return allow_any_origin(error_response(status, message));
}

std::optional<HttpResponse> Router::answer_at_once(const HttpRequest& request) {
  const Route* route = find_route(request);
  if (route == nullptr) {
    return answer_without_route(request);
  }
  if (std::optional<HttpResponse> refusal = check_access(route->access, request, options_)) {
    return refusal;
  }
  if (service_ == nullptr || is_closed_) {
    return error_response(503, is_closed_ ? "the server is stopping" : "the model is loading");
  }
  if (route->work == Work::kInstant) {
    return answer(*service_, request, {});
  }
  return std::nullopt;
}

HttpResponse Router::send_off(const HttpRequest& request, HttpResponse response) {
  const Service* service = service_;
  const Route* route = options_.enable_metrics ? find_route(request) : nullptr;
  if (service != nullptr && route != nullptr && !response.postponed) {
    service->dispatcher.metrics().count_response(route->path, request.method, response.status);
  }
  if (response.status >= 400 && request.path.starts_with("/v1/messages")) {
    reword_for_anthropic(response);
  }
  return allow_any_origin(std::move(response));
}

}  // namespace sapwood
