// The routes that change the server, and so need admin access.
#include <charconv>
#include <thread>

#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr double kMaxFlushWaitSeconds = 600;
constexpr auto kMaxPauseWait = std::chrono::minutes(1);
constexpr auto kRetryDelay = std::chrono::milliseconds(20);

HttpResponse done(std::string_view message) {
  return json_response(Json::object({{"message", message}, {"status", "ok"}}));
}

// With kNone, requests are aborted and the engine itself is not held.
bool is_quiet(const Service& service, Pause pause) {
  const EngineLoad load = service.engine.load();
  const bool is_empty = load.running_requests + load.waiting_requests == 0;
  return (pause == Pause::kNone ? is_empty : load.pause >= pause) &&
         service.dispatcher.open_batch_choices() == 0;
}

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
    std::this_thread::sleep_for(kRetryDelay);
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

// Answers once the engine is still, so that the caller can go straight on to flush the cache.
Result<HttpResponse> routes::pause_generation(Call& call) {
  const std::string mode =
      call.fields.optional_one_of("mode", {"abort", "retract", "in_place"}).value_or("abort");
  if (call.fields.failed()) {
    return call.fields.error();
  }
  const Pause pause = mode == "abort"     ? Pause::kNone
                      : mode == "retract" ? Pause::kRetract
                                          : Pause::kInPlace;
  call.service.dispatcher.pause(pause);
  const auto deadline = Dispatcher::Clock::now() + kMaxPauseWait;
  while (call.service.dispatcher.is_paused() && !is_quiet(call.service, pause)) {
    if (Dispatcher::Clock::now() >= deadline) {
      return error_response(503, "generation is paused, but a step is still running");
    }
    std::this_thread::sleep_for(kRetryDelay);
  }
  return done("Generation paused.");
}

Result<HttpResponse> routes::continue_generation(Call& call) {
  call.service.dispatcher.resume();
  return done("Generation continued.");
}

}  // namespace sapwood
