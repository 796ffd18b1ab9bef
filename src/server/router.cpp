#include "server/router.h"

#include <algorithm>

#include "base/log.h"
#include "server/access.h"
#include "server/responses.h"

namespace sapwood {
namespace {

// Fields are found by a scan, once for each prompt of a batch.
constexpr size_t kMaxBodyFields = 256;

enum class Work {
  kInstant,   // answered on the I/O thread, so that busy workers cannot delay it
  kBlocking,  // answered on a worker
  kJson,      // the same, with a JSON object as the body
};

struct Route {
  std::string_view path;  // one that ends in a slash stands for all below it
  std::string_view methods;
  Access access;
  Work work;
  Result<HttpResponse> (*answer)(Call&);
};

constexpr Route kRoutes[] = {
    {"/v1/chat/completions", "POST", Access::kUser, Work::kJson, routes::chat_completions},
    {"/v1/completions", "POST", Access::kUser, Work::kJson, routes::completions},
    {"/v1/responses", "POST", Access::kUser, Work::kJson, routes::create_response},
    {"/v1/responses/", "GET, DELETE", Access::kUser, Work::kBlocking, routes::stored_response},
    {"/v1/messages", "POST", Access::kUser, Work::kJson, routes::create_message},
    {"/v1/messages/count_tokens", "POST", Access::kUser, Work::kJson, routes::count_message_tokens},
    {"/generate", "POST, PUT", Access::kUser, Work::kJson, routes::generate},
    {"/tokenize", "POST", Access::kUser, Work::kJson, routes::tokenize},
    {"/v1/tokenize", "POST", Access::kUser, Work::kJson, routes::tokenize},
    {"/detokenize", "POST", Access::kUser, Work::kJson, routes::detokenize},
    {"/v1/detokenize", "POST", Access::kUser, Work::kJson, routes::detokenize},
    {"/health", "GET, HEAD", Access::kOpen, Work::kInstant, routes::health},
    {"/ready", "GET, HEAD", Access::kOpen, Work::kInstant, routes::health},
    {"/health_generate", "GET, HEAD", Access::kOpen, Work::kBlocking, routes::health_generate},
    {"/v1/models", "GET, HEAD", Access::kUser, Work::kInstant, routes::list_models},
    {"/v1/models/", "GET, HEAD", Access::kUser, Work::kInstant, routes::retrieve_model},
    {"/model_info", "GET, HEAD", Access::kUser, Work::kInstant, routes::model_info},
    {"/get_model_info", "GET, HEAD", Access::kUser, Work::kInstant, routes::model_info},
    {"/server_info", "GET, HEAD", Access::kUser, Work::kInstant, routes::server_info},
    {"/get_server_info", "GET, HEAD", Access::kUser, Work::kInstant, routes::server_info},
    {"/v1/loads", "GET, HEAD", Access::kUser, Work::kInstant, routes::loads},
    {"/flush_cache", "GET, POST", Access::kAdmin, Work::kBlocking, routes::flush_cache},
    {"/abort_request", "POST", Access::kAdmin, Work::kJson, routes::abort_request},
};

const Route* find_route(std::string_view path) {
  if (path.ends_with('/')) {
    path.remove_suffix(1);
  }
  const Route* found = std::ranges::find_if(kRoutes, [&](const Route& route) {
    return route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path;
  });
  return found == std::end(kRoutes) ? nullptr : found;
}

bool allows(const Route& route, const std::string& method) {
  return sapwood::format(" {},", route.methods).find(sapwood::format(" {},", method)) !=
         std::string::npos;
}

// Pages from any origin may use the API. Keys and the admin rule are what guard it.
HttpResponse allow_any_origin(HttpResponse response) {
  response.headers.emplace_back("Access-Control-Allow-Origin", "*");
  return response;
}

HttpResponse address_to(const HttpRequest& request, HttpResponse response) {
  if (response.status >= 400 && request.path.starts_with("/v1/messages")) {
    reword_for_anthropic(response);
  }
  return allow_any_origin(std::move(response));
}

HttpResponse preflight(const Route& route, const HttpRequest& request) {
  HttpResponse response;
  response.headers.emplace_back("Access-Control-Allow-Methods", route.methods);
  response.headers.emplace_back("Access-Control-Allow-Headers",
                                request.header("access-control-request-headers"));
  response.headers.emplace_back("Access-Control-Max-Age", "600");
  return response;
}

HttpResponse wrong_method(const Route& route) {
  HttpResponse response =
      error_response(405, sapwood::format("{} takes only {}", route.path, route.methods));
  response.headers.emplace_back("Allow", route.methods);
  return response;
}

HttpResponse run(const Route& route, Service& service, const HttpRequest& request,
                 const Wake& wake) {
  Result<Json> body = route.work == Work::kJson ? Json::parse(request.body) : Json::object();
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
  Call call{service, request, wake, *body, Fields(*body, field_error)};
  Result<HttpResponse> response = route.answer(call);
  return response ? std::move(*response) : error_response(response.error());
}

}  // namespace

std::optional<HttpResponse> Router::screen(const HttpRequest& request) {
  std::optional<HttpResponse> response = answer_at_once(request);
  return response ? std::optional(address_to(request, std::move(*response))) : std::nullopt;
}

HttpResponse Router::handle(const HttpRequest& request, const Wake& wake) {
  try {
    return address_to(request, run(*find_route(request.path), *service_, request, wake));
  } catch (const std::exception& error) {
    log_error("{} failed: {}", request.path, error.what());
    return refuse(500, "the server failed to handle this request; its log says why");
  }
}

HttpResponse Router::refuse(int status, std::string_view message) {
  return allow_any_origin(error_response(status, message));
}

std::optional<HttpResponse> Router::answer_at_once(const HttpRequest& request) {
  const Route* route = find_route(request.path);
  if (route == nullptr) {
    return error_response(404, sapwood::format("there is no route {}", request.path));
  }
  if (request.method == "OPTIONS") {
    return preflight(*route, request);
  }
  if (!allows(*route, request.method)) {
    return wrong_method(*route);
  }
  if (std::optional<HttpResponse> refusal = check_access(route->access, request, options_)) {
    return refusal;
  }
  if (service_ == nullptr || is_closed_) {
    return error_response(503, is_closed_ ? "the server is stopping" : "the model is loading");
  }
  if (route->work == Work::kInstant) {
    return run(*route, *service_, request, {});
  }
  return std::nullopt;
}

}  // namespace sapwood
