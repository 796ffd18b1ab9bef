#include "checkpoint/hub/download.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/log.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/digest.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/hub/retry.h"

namespace sapwood::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConnections = 8;

// What one thread downloads with.
struct Worker {
  Repository repository;
  std::stop_token stop;
};

// Runs `task(worker, index)` for each index below `count`. The first failure stops the others, and
// is thrown again here.
void run_in_parallel(const Settings& settings, const std::string& id, size_t count,
                     const std::function<void(Worker&, size_t)>& task) {
  std::atomic<size_t> next = 0;
  std::stop_source stop;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      Worker worker{Repository(settings, id, stop.get_token()), stop.get_token()};
      for (size_t index = next++; index < count && !stop.stop_requested(); index = next++) {
        task(worker, index);
      }
    } catch (const std::exception&) {
      if (stop.request_stop()) {
        failure = std::current_exception();
      }
    }
  };
  std::vector<std::jthread> threads(std::min(count, kMaxConnections));
  std::ranges::generate(threads, [&] { return std::jthread(work); });
  threads.clear();
  if (failure) {
    std::rethrow_exception(failure);
  }
}

int64_t bytes_to_fetch(const ModelCache& cache, const RemoteFile& file) {
  if (exists(cache.blob(file))) {
    return 0;
  }
  std::error_code absent;
  const uintmax_t partial_bytes = file_size(cache.partial_blob(file), absent);
  return absent ? file.bytes : std::max<int64_t>(file.bytes - partial_bytes, 0);
}

void require_space(const fs::path& folder, int64_t bytes) {
  const fs::space_info disk = space(folder);
  // Some network file systems report no size at all.
  if (disk.capacity > 0 && disk.available < bytes) {
    throw StartupError(
        "the download needs {}, but the disk of {} has {} free: make room, or set HF_HOME to a "
        "folder on another disk",
        format_bytes(bytes), folder.string(), format_bytes(static_cast<int64_t>(disk.available)));
  }
}

// Appends to `partial` until it is whole. Only attempts that bring nothing count as failures, so a
// long download survives any number of broken connections.
void fetch_rest(Repository& repository, const RemoteFile& file, File& partial, Progress& progress) {
  const auto append = [&](std::string_view bytes) {
    if (partial.bytes() + std::ssize(bytes) > file.bytes) {
      throw HubError(format("the hub sends more of {} than it announced", file.name), false);
    }
    partial.append(bytes);
    progress.add(std::ssize(bytes));
  };
  const auto advance = [&] {
    const int64_t first_byte = partial.bytes();
    try {
      repository.fetch(file, first_byte, append);
    } catch (const HubError& error) {
      if (!error.may_pass() || partial.bytes() == first_byte) {
        throw;
      }
      progress.warn(format("resuming {}: {}", file.name, error.what()));
    }
    if (partial.bytes() == first_byte) {
      throw HubError(format("the hub sends less of {} than it announced", file.name), true);
    }
  };
  while (partial.bytes() < file.bytes) {
    with_retries(advance);
  }
}

// The caller holds the blob's lock.
void fetch_blob(Repository& repository, const ModelCache& cache, const RemoteFile& file,
                Progress& progress) {
  File partial(cache.partial_blob(file), File::Mode::kAppend);
  const auto fetch_and_verify = [&] {
    fetch_rest(repository, file, partial, progress);
    const bool intact = partial.bytes() == file.bytes && matches_etag(partial, file.etag);
    if (!intact) {
      partial.clear();
    }
    return intact;
  };
  if (!fetch_and_verify()) {
    // What an earlier run left may have been damaged by a crash.
    progress.warn(format("{} does not match its hash; downloading it again", file.name));
    if (!fetch_and_verify()) {
      throw StartupError("{} arrives damaged: its hash is not {}", file.name, file.etag);
    }
  }
  partial.flush_to_disk();
  rename(partial.path(), cache.blob(file));
}

void fetch_file(Worker& worker, const ModelCache& cache, const RemoteFile& file,
                Progress& progress) {
  File lock(cache.lock(file), File::Mode::kAppend);
  if (!lock.try_lock()) {
    progress.warn(format("waiting for another process that is downloading {}", file.name));
    while (!lock.try_lock()) {
      if (worker.stop.stop_requested()) {
        return;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }
  if (!exists(cache.blob(file))) {
    fetch_blob(worker.repository, cache, file, progress);
  }
  cache.link_into_snapshot(file);
}

}  // namespace

void download_files(const Settings& settings, const std::string& id, const std::string& commit,
                    std::vector<std::string> names) {
  const ModelCache cache(settings.cache_folder, id);
  std::erase_if(names, [&](const auto& name) { return exists(cache.snapshot(commit) / name); });
  if (names.empty()) {
    return;
  }
  std::vector<RemoteFile> files(names.size());
  run_in_parallel(settings, id, files.size(), [&](Worker& worker, size_t index) {
    files[index] = with_retries([&] { return worker.repository.describe(commit, names[index]); });
  });

  int64_t total_bytes = 0;
  for (const RemoteFile& file : files) {
    total_bytes += bytes_to_fetch(cache, file);
  }
  cache.create_folders();
  require_space(cache.blobs(), total_bytes);
  log_info("downloading {} of {} ({})",
           names.size() == 1 ? names[0] : format("{} files", names.size()), id,
           format_bytes(total_bytes));
  Progress progress(total_bytes, settings.progress_bar);
  run_in_parallel(settings, id, files.size(), [&](Worker& worker, size_t index) {
    fetch_file(worker, cache, files[index], progress);
  });
}

}  // namespace sapwood::hub
