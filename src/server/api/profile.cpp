// The routes that record a profile.
#include <cstdlib>

#include "base/trace.h"
#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/random_id.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr size_t kMaxWordBytes = 100;
constexpr size_t kMaxActivities = 8;

std::string default_folder() {
  for (const char* variable : {"SGLANG_TORCH_PROFILER_DIR", "TMPDIR"}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder != '\0') {
      return folder;
    }
  }
  return "/tmp";
}

std::filesystem::path read_path(Fields& fields) {
  const std::string folder = fields.text("output_dir", kMaxPathBytes).value_or("");
  if (folder.find('\0') != std::string::npos) {
    fields.fail("output_dir", "must be a path");
  }
  const std::string prefix = fields.text("profile_prefix", kMaxWordBytes).value_or("sapwood");
  if (prefix.find('/') != std::string::npos || prefix.find('\0') != std::string::npos) {
    fields.fail("profile_prefix", "must be part of a file's name");
  }
  return std::filesystem::path(folder.empty() ? default_folder() : folder) /
         sapwood::format("{}-{}-{:.8}.trace.json", prefix, std::time(nullptr), random_id(""));
}

}  // namespace

Result<HttpResponse> routes::start_profile(Call& call) {
  Fields& fields = call.fields;
  const std::filesystem::path path = read_path(fields);
  const trace::Window window{.skipped_steps = fields.integer("start_step", 0).value_or(0),
                             .steps = fields.integer("num_steps", 1)};
  for (const std::string& activity : fields.texts("activities", kMaxActivities, kMaxWordBytes)) {
    if (activity != "CPU" && activity != "GPU") {
      fields.fail("activities", "may hold only CPU and GPU");
    }
  }
  fields.refuse({"profile_by_stage", "profile_stages"});
  if (fields.failed()) {
    return fields.error();
  }
  if (const Status started = call.service.profiler.start(path, window); !started) {
    return started.error();
  }
  return text_response(sapwood::format("Start profiling.\n{}\n", path.string()));
}

Result<HttpResponse> routes::stop_profile(Call& call) {
  const Result<std::string> path = call.service.profiler.stop();
  if (!path) {
    return path.error();
  }
  return text_response(sapwood::format("Stop profiling.\n{}\n", *path));
}

}  // namespace sapwood
