// The routes that serve the web page. It holds no data: its scripts call the API like any client.
#include <algorithm>

#include "server/api/routes.h"
#include "server/page/files.h"
#include "server/responses.h"

namespace sapwood {
namespace {

// Nothing inline and nothing from another origin. With Trusted Types required and no policy
// allowed, the browser refuses to parse any string as HTML, so no slip in a script can run a reply.
constexpr const char* kContentSecurityPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const char* media_type(std::string_view name) {
  if (name.ends_with(".js")) {
    return "text/javascript; charset=utf-8";
  }
  if (name.ends_with(".css")) {
    return "text/css; charset=utf-8";
  }
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

HttpResponse file_response(std::string_view name) {
  const auto file = std::ranges::find(page_files(), name, &PageFile::name);
  if (file == page_files().end()) {
    return error_response(404, sapwood::format("the page has no file {}", name));
  }
  return {.headers = {{"Content-Type", media_type(name)},
                      {"Content-Security-Policy", kContentSecurityPolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      {"Cache-Control", "no-cache"}},
          .body = std::string(file->text)};
}

}  // namespace

Result<HttpResponse> routes::page(Call& /*call*/) {
  return file_response("index.html");
}

Result<HttpResponse> routes::page_file(Call& call) {
  return file_response(call.path_id);
}

}  // namespace sapwood
