#include "tiers/store/shared_files.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <ctime>
#include <random>
#include <thread>

namespace sapwood::store {

uint64_t unique_number() {
  static std::atomic<uint64_t> next = [] {
    std::random_device device;
    return uint64_t{device()} << 32 | device();
  }();
  return next++;
}

Descriptor open_to_read(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
}

Descriptor open_to_update(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kFileMode));
}

Descriptor create_file(const std::string& path) {
  const auto create = [&path] {
    return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode);
  };
  int file = create();
  if (file < 0 && errno == ENOENT) {
    mkdir(path.substr(0, path.rfind('/')).c_str(), kFolderMode);
    file = create();
  }
  return Descriptor(file);
}

// These locks belong to the open file, so they also part threads, work over NFS, and end with their
// process. Polling bounds the wait for a holder that is stopped. Where the file system has no
// locks, going on without them makes only the cap inexact.
bool set_lock(const Descriptor& file, off_t byte, short type) {
  const Deadline deadline = Deadline::clock::now() + std::chrono::seconds(5);
  std::chrono::microseconds pause(50);
  flock lock{.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  while (fcntl(file.number(), F_OFD_SETLK, &lock) != 0 && (errno == EAGAIN || errno == EACCES)) {
    if (Deadline::clock::now() > deadline) {
      errno = ETIMEDOUT;
      return false;
    }
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, std::chrono::microseconds(5000));
  }
  return true;
}

// Eviction goes by the time of modification. Setting it is a write, so a recent one will do.
void note_use(const std::string& path, const struct stat& status) {
  constexpr time_t kRecentSeconds = 60;
  if (status.st_mtim.tv_sec + kRecentSeconds < time(nullptr)) {
    utimensat(AT_FDCWD, path.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
  }
}

}  // namespace sapwood::store
