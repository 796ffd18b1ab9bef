#include "server/access.h"

#include "server/responses.h"

namespace sapwood {
namespace {

// Takes a time that depends only on the length of what the client has sent.
bool is_key(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t index = 0; index < given.size(); ++index) {
    difference = difference | static_cast<unsigned char>(given[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

// Anthropic's clients send it as X-Api-Key.
bool presents_key(const HttpRequest& request, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = request.header("authorization");
  const bool is_bearer = to_lower(authorization.substr(0, kScheme.size())) == kScheme;
  return !key.empty() && ((is_bearer && is_key(authorization.substr(kScheme.size()), key)) ||
                          is_key(request.header("x-api-key"), key));
}

// A proxy on this machine speaks for a client that may be anywhere.
bool is_local(const HttpRequest& request) {
  return request.from_loopback && request.header("forwarded").empty() &&
         request.header("x-forwarded-for").empty() && request.header("x-real-ip").empty();
}

bool names_loopback(std::string_view host) {
  host = host.substr(0, host.starts_with('[') ? host.find(']') + 1 : host.find(':'));
  return host == "localhost" || host == "127.0.0.1" || host == "[::1]";
}

// Any page that the user opens can make the browser call a local port. A page whose own name has
// been pointed at 127.0.0.1 even passes as the same origin, so the name is checked too.
bool is_from_another_site(const HttpRequest& request) {
  const std::string_view site = request.header("sec-fetch-site");
  if (!site.empty() && site != "same-origin" && site != "none") {
    return true;
  }
  const std::string_view origin = request.header("origin");
  const std::string_view host = request.header("host");
  return !origin.empty() && !(origin == "http://" + std::string(host) && names_loopback(host));
}

HttpResponse unauthorized() {
  HttpResponse response =
      error_response(401, "a valid key is needed, as 'Authorization: Bearer KEY'");
  response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace

std::optional<HttpResponse> check_access(Access access, const HttpRequest& request,
                                         const ServerOptions& options) {
  if (access == Access::kOpen || presents_key(request, options.admin_api_key)) {
    return std::nullopt;
  }
  const bool has_api_key = presents_key(request, options.api_key);
  if (access == Access::kAdmin && !options.admin_api_key.empty()) {
    return has_api_key ? error_response(403, "this route needs the admin key") : unauthorized();
  }
  if (!options.api_key.empty()) {
    return has_api_key ? std::nullopt : std::optional(unauthorized());
  }
  if (access == Access::kAdmin && (!is_local(request) || is_from_another_site(request))) {
    return error_response(403,
                          "with no key set, this route serves only programs on the server's own "
                          "machine; start the server with --admin-api-key to open it to others");
  }
  return std::nullopt;
}

}  // namespace sapwood
