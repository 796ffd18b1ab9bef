#include "server/standby.h"

#include "server/responses.h"

namespace sapwood {

std::optional<HttpResponse> Standby::screen(const HttpRequest& request) {
  if (request.path != "/health" && request.path != "/health_generate") {
    return error_response(404, "this node only computes; send requests to node 0");
  }
  return is_healthy_ ? HttpResponse{} : error_response(503, "the model is loading");
}

HttpResponse Standby::handle(const HttpRequest& /*request*/, const Wake& /*wake*/) {
  SAPWOOD_UNREACHABLE();
}

HttpResponse Standby::refuse(int status, std::string_view message) {
  return error_response(status, message);
}

}  // namespace sapwood
