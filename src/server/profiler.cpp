#include "server/profiler.h"

#include <cstdio>
#include <future>
#include <utility>

#include "base/log.h"
#include "base/trace.h"
#include "server/batch/disk.h"

namespace sapwood {

// A thread of its own does the writing, since it may be the engine's thread that ends a recording.
class Profiler::Profile {
 public:
  Profile(const std::string& path, const trace::Window& window)
      : path_(path),
        file_(path, DiskFile::Mode::kReplace),
        recording_(std::in_place, window),
        outcome_(std::async(std::launch::async, [this] { return write(); })) {}
  ~Profile() { stop(); }

  Result<std::string> finish() {
    stop();
    return outcome_.get();
  }

 private:
  void stop() {
    const std::scoped_lock lock(mutex_);
    if (recording_) {
      recording_->stop();
    }
  }

  Result<std::string> write() {
    recording_->wait_for_end();
    if (recording_->is_full()) {
      log_warning("the profile is full, and so has ended early");
    }
    Result<std::string> outcome = path_;
    try {
      recording_->write([this](std::string_view text) { file_.append(text); });
      log_info("wrote the profile {}", path_);
    } catch (const DiskError& error) {
      log_error("{}", error.what());
      std::remove(path_.c_str());
      outcome = Error{.message = error.what(), .kind = ErrorKind::kUnavailable};
    }
    const std::scoped_lock lock(mutex_);
    recording_.reset();
    return outcome;
  }

  std::string path_;
  DiskFile file_;
  std::mutex mutex_;  // guards the end of `recording_`, which gives its memory back
  std::optional<trace::Recording> recording_;
  std::future<Result<std::string>> outcome_;  // last, because its destructor waits for the thread
};

Profiler::Profiler() = default;
Profiler::~Profiler() = default;

Status Profiler::start(const std::filesystem::path& file, const trace::Window& window) {
  const std::scoped_lock lock(mutex_);
  if (trace::is_on()) {
    return invalid("a profile is being recorded already; end it with /stop_profile");
  }
  profile_.reset();
  std::error_code failure;
  if (std::filesystem::create_directories(file.parent_path(), failure); failure) {
    return invalid("cannot create {}: {}", file.parent_path().string(), failure.message());
  }
  try {
    profile_ = std::make_unique<Profile>(file, window);
  } catch (const DiskError& error) {
    return invalid("{}", error.what());
  }
  return Ok{};
}

Result<std::string> Profiler::stop() {
  const std::scoped_lock lock(mutex_);
  if (!profile_) {
    return invalid("there is no profile to stop; begin one with /start_profile");
  }
  return std::exchange(profile_, nullptr)->finish();
}

}  // namespace sapwood
