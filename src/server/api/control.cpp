// The routes that change the server, and so need admin access.
#include <charconv>
#include <thread>

#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr double kMaxFlushWaitSeconds = 600;
constexpr auto kFlushRetryDelay = std::chrono::milliseconds(20);

}  // namespace

Result<HttpResponse> routes::flush_cache(Call& call) {
  const std::string timeout = call.request.parameter("timeout");
  const char* end = timeout.data() + timeout.size();
  double seconds = 0;
  if (std::from_chars(timeout.data(), end, seconds).ptr != end ||
      !(seconds >= 0 && seconds <= kMaxFlushWaitSeconds)) {
    return invalid("timeout must be between 0 and {} seconds", kMaxFlushWaitSeconds);
  }
  const auto deadline = Dispatcher::Clock::now() + std::chrono::duration<double>(seconds);
  while (true) {
    const Status flushed = call.service.engine.flush_cache();
    if (flushed) {
      return text_response("Cache flushed.\n");
    }
    if (Dispatcher::Clock::now() >= deadline) {
      return error_response(400, flushed.error().message);
    }
    std::this_thread::sleep_for(kFlushRetryDelay);
  }
}

Result<HttpResponse> routes::abort_request(Call& call) {
  const bool aborts_all = call.fields.flag("abort_all").value_or(false);
  const std::string name = call.fields.text("rid", 2 * kMaxNameBytes).value_or("");
  if (!aborts_all && name.empty()) {
    call.fields.fail("rid", "is required, unless abort_all is true");
  }
  if (call.fields.failed()) {
    return call.fields.error();
  }
  call.service.dispatcher.abort(aborts_all ? std::nullopt : std::optional<std::string_view>(name));
  return HttpResponse{};
}

}  // namespace sapwood
