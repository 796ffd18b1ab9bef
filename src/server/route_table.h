// Which function answers which path and method, for whom, and on what thread.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "server/access.h"
#include "server/api/routes.h"

namespace sapwood {

enum class Work : uint8_t {
  kInstant,       // answered on the I/O thread, so that busy workers cannot delay it
  kBlocking,      // answered on a worker
  kUpload,        // the same, with a larger body
  kJson,          // the same, with a JSON object as the body
  kOptionalJson,  // the same, or with no body
};

struct Route {
  bool allows(std::string_view method) const;

  // If the path is this route's, the part of it that stands for the braces, if there are any.
  std::optional<std::string_view> match(std::string_view request_path) const;

  std::string_view path;  // `{model}` is any number of segments, and other braces are one
  std::string_view methods;
  Access access;
  Work work;
  Result<HttpResponse> (*answer)(Call&);
};

// A path may have several routes, for different methods.
std::span<const Route> route_table();

}  // namespace sapwood
