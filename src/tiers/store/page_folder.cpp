#include "tiers/store/page_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>
#include <unordered_map>

#include "base/arithmetic.h"
#include "tiers/store/page_format.h"
#include "tiers/store/runs.h"

namespace sapwood::store {
namespace {

constexpr int kShards = 256;  // subfolders, named by a key's first byte
constexpr size_t kNameLength = 2 * sizeof(StoreKey);
constexpr std::string_view kPacksFolder = "packs-v1";
constexpr size_t kPackNameLength = 16;

// Bytes of `usage` that serve as locks. A writer holds the first alone while it counts, and shares
// the second while it writes. A sweep holds both alone.
constexpr off_t kCountingLock = 0;
constexpr off_t kWritingLock = 1;

int64_t on_disk(int64_t bytes) {
  return round_up(bytes, 4096);
}

struct Fit {
  size_t pages = 0;
  int64_t bytes = 0;
};

// The leading pages that fit into `room` bytes.
Fit fitting(std::span<const StorePage> pages, int64_t room) {
  Fit fit;
  while (fit.pages < pages.size() && fit.bytes + on_disk(pages[fit.pages].bytes()) <= room) {
    fit.bytes += on_disk(pages[fit.pages++].bytes());
  }
  return fit;
}

struct UsageRecord {
  int64_t bytes = 0;
  int64_t complement = 0;
};

std::optional<int64_t> read_usage(const Descriptor& file) {
  UsageRecord record;
  if (pread(file.number(), &record, sizeof record, 0) != sizeof record || record.bytes < 0 ||
      record.complement != ~record.bytes) {
    return std::nullopt;
  }
  return record.bytes;
}

bool write_usage(const Descriptor& file, int64_t bytes) {
  const UsageRecord record{bytes, ~bytes};
  return pwrite(file.number(), &record, sizeof record, 0) == sizeof record;
}

}  // namespace

struct PageFolder::Entry {
  std::string path;
  int64_t bytes = 0;
  int64_t last_use_ns = 0;
};

FolderOptions FolderOptions::read(Settings& settings, std::string path) {
  FolderOptions options{.path = std::move(path),
                        .max_bytes = settings.size("max_size").value_or(int64_t{64} << 30),
                        .min_free_bytes = settings.size("min_free_space"),
                        .threads = settings.integer("threads", 8, 1, 64)};
  if (options.path.empty()) {
    throw StartupError("file_storage_path is empty");
  }
  if (options.max_bytes < on_disk(1)) {
    throw StartupError("max_size must be at least {} bytes", on_disk(1));
  }
  return options;
}

PageFolder::PageFolder(const FolderOptions& options)
    : options_(options),
      root_(options.path + '/' + format_name()),
      index_(sapwood::format("{}/{}.index", root_, kPacksFolder)) {
  std::error_code error;
  std::filesystem::create_directories(options.path, error);
  if (!error && ((mkdir(root_.c_str(), kFolderMode) != 0 && errno != EEXIST) ||
                 access((root_ + '/').c_str(), R_OK | W_OK | X_OK) != 0)) {
    error.assign(errno, std::generic_category());
  }
  // A full disk is no reason not to start.
  if (error && error != std::errc::no_space_on_device) {
    throw StartupError("cannot use the folder {}: {}", root_, error.message());
  }
}

std::string PageFolder::path_of(const StoreKey& key) const {
  const std::string name = name_of(key);
  return sapwood::format("{}/{:.2}/{}", root_, name, name);
}

std::string PageFolder::path_of_pack(uint64_t pack) const {
  return sapwood::format("{}/{}/{:016x}", root_, kPacksFolder, pack);
}

Descriptor PageFolder::create_draft(const StoreKey& key, std::string& path) const {
  path = sapwood::format("{}.{:016x}", path_of(key), unique_number());
  return create_file(path);
}

Result<PageFolder::Reservation> PageFolder::reserve(std::span<const StorePage> pages) {
  Result<Descriptor> usage = lock_usage();
  if (!usage) {
    return usage.error();
  }
  // Pages that could never fit are no reason to evict.
  pages = pages.first(fitting(pages, options_.max_bytes).pages);
  std::optional<int64_t> used = read_usage(*usage);
  int64_t limit = used ? capacity(*used) : 0;
  if (!used || fitting(pages, limit - *used).pages < pages.size()) {
    if (!set_lock(*usage, kWritingLock, F_WRLCK)) {
      return failure("lock");
    }
    std::vector<Entry> entries = list();
    int64_t found = 0;
    for (const Entry& entry : entries) {
      found += entry.bytes;
    }
    limit = capacity(found);
    // A sweep looks at every file, so it frees a tenth more than is needed now.
    used = evict(std::move(entries), limit - limit / 10 - fitting(pages, limit).bytes);
  }
  const auto [count, bytes] = fitting(pages, limit - *used);
  if (!write_usage(*usage, *used + bytes) || !set_lock(*usage, kWritingLock, F_RDLCK)) {
    return failure("write to");
  }
  set_lock(*usage, kCountingLock, F_UNLCK);
  return Reservation{*std::move(usage), count};
}

Status PageFolder::clear() {
  const Result<Descriptor> usage = lock_usage();
  if (!usage) {
    return usage.error();
  }
  if (!set_lock(*usage, kWritingLock, F_WRLCK)) {
    return failure("lock");
  }
  const int64_t left = evict(list(), -1);
  write_usage(*usage, left);
  if (left > 0) {
    return Error{.message = sapwood::format("cannot remove {} from {}", format_bytes(left), root_),
                 .kind = ErrorKind::kUnavailable};
  }
  return Ok{};
}

Result<Descriptor> PageFolder::lock_usage() const {
  const std::string path = root_ + "/usage";
  Descriptor file = open_to_update(path);
  if (!file && errno == ENOENT) {  // someone has removed the folder
    std::error_code ignored;
    std::filesystem::create_directories(options_.path, ignored);
    mkdir(root_.c_str(), kFolderMode);
    file = open_to_update(path);
  }
  if (!file) {
    return failure("write to");
  }
  if (!set_lock(file, kCountingLock, F_WRLCK)) {
    return failure("lock");
  }
  return file;
}

Error PageFolder::failure(std::string_view action) const {
  return {.message = sapwood::format("cannot {} {}: {}", action, root_, last_error()),
          .kind = ErrorKind::kUnavailable};
}

// The cap, or less if the disk has no room for that much.
int64_t PageFolder::capacity(int64_t used_bytes) const {
  struct statvfs disk{};
  if (statvfs(root_.c_str(), &disk) != 0 || disk.f_blocks == 0) {
    return options_.max_bytes;
  }
  const auto bytes = [&disk](fsblkcnt_t blocks) {
    return static_cast<int64_t>(std::min(static_cast<double>(blocks) * disk.f_frsize, 0x1p60));
  };
  const int64_t to_leave =
      options_.min_free_bytes.value_or(std::min(int64_t{1} << 30, bytes(disk.f_blocks) / 20));
  const int64_t reachable =
      std::min(used_bytes, options_.max_bytes) + bytes(disk.f_bavail) - to_leave;
  return std::clamp<int64_t>(reachable, 0, options_.max_bytes);
}

// The pages and packs. Nobody is writing now, so any draft is a dead writer's, and is removed.
std::vector<PageFolder::Entry> PageFolder::list() const {
  std::vector<Entry> entries;
  std::mutex mutex;
  for_each_run(kShards + 1, 1, options_.threads, [&](size_t shard, size_t) {
    const bool has_packs = shard == kShards;
    const std::string path = has_packs ? sapwood::format("{}/{}/", root_, kPacksFolder)
                                       : sapwood::format("{}/{:02x}/", root_, shard);
    const size_t length = has_packs ? kPackNameLength : kNameLength;
    DIR* const folder = opendir(path.c_str());
    if (folder == nullptr) {
      return;
    }
    while (const dirent* item = readdir(folder)) {
      const std::string_view name = item->d_name;
      struct stat status{};
      if (name.size() < length || name.find_first_not_of("0123456789abcdef") < length) {
        continue;
      }
      if (name.size() > length) {
        unlinkat(dirfd(folder), item->d_name, 0);
      } else if (fstatat(dirfd(folder), item->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
        const std::scoped_lock lock(mutex);
        entries.push_back({path + item->d_name, on_disk(status.st_size),
                           status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec});
      }
    }
    closedir(folder);
  });
  return entries;
}

// Keeps the most recently used. Returns the bytes that are left.
int64_t PageFolder::evict(std::vector<Entry> entries, int64_t bytes_to_keep) {
  std::ranges::sort(entries, std::greater(), &Entry::last_use_ns);
  std::atomic<int64_t> left = 0;
  std::span<const Entry> victims = entries;
  for (; !victims.empty() && left + victims.front().bytes <= bytes_to_keep;
       victims = victims.subspan(1)) {
    left += victims.front().bytes;
  }
  for_each_run(victims.size(), 64, options_.threads, [&](size_t first, size_t count) {
    for (const Entry& victim : victims.subspan(first, count)) {
      if (unlink(victim.path.c_str()) != 0 && errno != ENOENT) {
        left += victim.bytes;
      }
    }
  });
  std::unordered_map<uint64_t, bool> exists;
  index_.prune([&](uint64_t pack) {
    const auto [entry, is_new] = exists.try_emplace(pack);
    if (is_new) {
      entry->second = access(path_of_pack(pack).c_str(), F_OK) == 0;
    }
    return entry->second;
  });
  return left;
}

}  // namespace sapwood::store
