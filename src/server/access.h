// Who may call a route.
#pragma once

#include <optional>

#include "server/http/message.h"
#include "server/server.h"

namespace sapwood {

enum class Access {
  kOpen,
  kUser,   // needs the API key if one is set; the admin key does too
  kAdmin,  // needs the admin key if set, else the API key if set, else a local client
};

// The refusal, if the request may not go on.
std::optional<HttpResponse> check_access(Access access, const HttpRequest& request,
                                         const ServerOptions& options);

}  // namespace sapwood
