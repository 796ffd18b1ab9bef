// The file back end for a 3FS mount. It reads in large direct requests, which pass by the page
// cache and its small read-ahead.
#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "tiers/store/file.h"

namespace sapwood::store {
namespace {

constexpr int64_t kBlockBytes = 4096;  // a direct read's address, offset and size are multiples
constexpr int64_t kBounceBytes = 4 << 20;
constexpr int64_t kSmallPageBytes = 512 << 10;

bool is_aligned(std::span<std::byte> range) {
  return (reinterpret_cast<uintptr_t>(range.data()) | range.size()) % kBlockBytes == 0;
}

// Reads the file from `offset` to its end at `file_bytes`, through an aligned buffer.
bool read_bouncing(int file, int64_t offset, int64_t file_bytes, Ranges ranges) {
  const int64_t buffer_bytes = std::min(round_up(file_bytes - offset, kBlockBytes), kBounceBytes);
  const std::unique_ptr<std::byte, void (*)(void*)> buffer(
      static_cast<std::byte*>(std::aligned_alloc(kBlockBytes, buffer_bytes)), std::free);
  std::span<std::byte> buffered;
  for (std::span<std::byte> range : ranges) {
    while (!range.empty()) {
      if (buffered.empty()) {
        const ssize_t got = TEMP_FAILURE_RETRY(pread(file, buffer.get(), buffer_bytes, offset));
        if (got <= 0) {
          errno = got == 0 ? ENODATA : errno;
          return false;
        }
        buffered = {buffer.get(), static_cast<size_t>(got)};
        offset += got;
      }
      const size_t bytes = std::min(range.size(), buffered.size());
      std::memcpy(range.data(), buffered.data(), bytes);
      range = range.subspan(bytes);
      buffered = buffered.subspan(bytes);
    }
  }
  return true;
}

// Straight into the leading ranges that are aligned. As a rule that leaves only the seal, which
// takes a second request; a small page is sooner copied.
bool read_direct(int file, const StorePage& page) {
  const Ranges ranges = page.ranges;
  const size_t candidates = page.bytes() > kSmallPageBytes ? ranges.size() : 0;
  size_t aligned = 0;
  int64_t offset = 0;
  for (; aligned < candidates && is_aligned(ranges[aligned]); ++aligned) {
    offset += static_cast<int64_t>(ranges[aligned].size());
  }
  return fcntl(file, F_SETFL, O_DIRECT) == 0 && read_file(file, ranges.first(aligned)) &&
         read_bouncing(file, offset, page.bytes(), ranges.subspan(aligned));
}

class DirectMover final : public FileMover {
 public:
  Status read(std::span<const OpenPage> pages) override {
    Status status = Ok{};
    for (const OpenPage& open : pages) {
      const int file = open.file.number();
      // Some mounts allow no direct reads, and neither does some pinned memory.
      if (read_direct(file, *open.page) ||
          (fcntl(file, F_SETFL, 0) == 0 && read_file(file, open.page->ranges))) {
        *open.outcome = Outcome::kDone;
      } else {
        status = Error{last_error()};
      }
    }
    return status;
  }
};

}  // namespace

std::unique_ptr<Medium> open_hf3fs(Settings& settings, const SharedMemory&) {
  const FolderOptions options =
      FolderOptions::read(settings, settings.required_text("file_storage_path"));
  settings.finish();
  return make_file_medium(options, std::make_unique<DirectMover>());
}

}  // namespace sapwood::store
