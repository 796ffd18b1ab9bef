#include "server/batch/offline.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/arithmetic.h"
#include "server/api/routes.h"
#include "server/batch/runner.h"
#include "server/watchdog.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxShownProblems = 10;

void check_paths(const fs::path& input, const fs::path& output) {
  for (const fs::path& path : {input, output}) {
    if (fs::exists(path) && !fs::is_regular_file(path)) {
      throw StartupError("{} must be a regular file, not a folder or a pipe", path.string());
    }
  }
  if (fs::exists(input) && fs::exists(output) && fs::equivalent(input, output)) {
    throw StartupError("the output would overwrite the input, {}", input.string());
  }
  const fs::path folder = fs::absolute(output).parent_path();
  if (access(folder.c_str(), W_OK) != 0) {
    throw DiskError("write in", folder.string(), errno);
  }
}

}  // namespace

OfflineBatch::OfflineBatch(std::string input_path, std::string output_path)
    : input_path_(std::move(input_path)), output_path_(std::move(output_path)) {
  check_paths(input_path_, output_path_);
  survey_ = survey_input(input_path_, /*endpoint=*/"");
  std::vector<std::string> lines;
  for (const BatchProblem& problem : survey_.problems) {
    if (lines.size() == kMaxShownProblems) {
      lines.emplace_back("and more");
      break;
    }
    const std::string place = problem.line > 0 ? sapwood::format("line {}: ", problem.line) : "";
    lines.push_back(place + problem.message);
  }
  if (!lines.empty()) {
    throw StartupError("{} cannot be run:\n  {}", input_path_, join(lines, "\n  "));
  }
}

BatchCounts OfflineBatch::run(Engine& engine, const ServerOptions& options,
                              const Report& report) const {
  Service service{.options = options, .engine = engine};
  const Watchdog watchdog(engine, service.dispatcher.metrics(), options.watchdog_seconds);
  const uint64_t model = std::hash<std::string>()(engine.info().model_path);
  const std::string id = sapwood::format("batch_{:016x}", random_bits(survey_.fingerprint, model));
  BatchWork work(input_path_, /*endpoint=*/"", journal_path(), id, survey_.requests);
  BatchRunner runner(service);
  runner.add(work);
  for (report(work.journal.counts()); !work.is_done(); report(work.journal.counts())) {
    runner.advance();
    if (!work.failure.empty()) {
      throw StartupError("{}", work.failure);
    }
  }
  work.journal.write_rows(Journal::Rows::kAll, output_path_);
  fs::remove(journal_path());
  return work.journal.counts();
}

}  // namespace sapwood
