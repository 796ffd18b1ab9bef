#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace sapwood {

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)) {
  const int access = mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT | O_APPEND;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  descriptor_ = open(path_.c_str(), access | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor_ < 0) {
    fail("open");
  }
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    throw StartupError("{} is not a regular file", path_.string());
  }
}

File::~File() {
  close(descriptor_);
}

int64_t File::bytes() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) {
    fail("measure");
  }
  return status.st_size;
}

int64_t File::modified_nanoseconds() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) {
    fail("examine");
  }
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, out.data(), out.size(), offset));
    if (count < 0) {
      fail("read");
    }
    if (count == 0) {
      throw StartupError("{} is cut short: it has no byte {}", path_.string(), offset);
    }
    out = out.subspan(count);
    offset += count;
  }
}

std::string File::read_string(int64_t offset, int64_t count) const {
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) {
      fail("write");
    }
    bytes.remove_prefix(count);
  }
}

void File::clear() {
  if (ftruncate(descriptor_, 0) != 0) {
    fail("empty");
  }
}

void File::flush_to_disk() {
  if (fdatasync(descriptor_) != 0) {
    fail("write");
  }
}

bool File::try_lock() {
  // Any other error comes from a file system that has no locks, where nobody can hold one.
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void File::fail(std::string_view action) const {
  const std::string reason = std::generic_category().message(errno);
  throw StartupError("cannot {} {}: {}", action, path_.string(), reason);
}

bool stays_inside_folder(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace sapwood
