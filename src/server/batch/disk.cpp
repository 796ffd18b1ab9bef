#include "server/batch/disk.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/strings.h"

namespace sapwood {
namespace {

int open_flags(DiskFile::Mode mode) {
  if (mode == DiskFile::Mode::kRead) {
    return O_RDONLY;
  }
  return O_RDWR | O_CREAT | O_APPEND | (mode == DiskFile::Mode::kReplace ? O_TRUNC : 0);
}

}  // namespace

DiskError::DiskError(std::string_view action, std::string_view path, int code)
    : std::system_error(code, std::generic_category(),
                        sapwood::format("cannot {} {}", action, path)) {}

DiskFile::DiskFile(std::string path, Mode mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), open_flags(mode) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    throw DiskError("open", path_, errno);
  }
}

DiskFile::~DiskFile() {
  close(descriptor_);
}

size_t DiskFile::read(int64_t offset, size_t bytes, std::string& out) const {
  const size_t start = out.size();
  out.resize(start + bytes);
  size_t done = 0;
  for (ssize_t count = 1; done < bytes && count > 0; done += count) {
    count = TEMP_FAILURE_RETRY(pread(descriptor_, &out[start + done], bytes - done, offset + done));
    if (count < 0) {
      throw DiskError("read", path_, errno);
    }
  }
  out.resize(start + done);
  return done;
}

void DiskFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) {
      throw DiskError("write", path_, errno);
    }
    bytes.remove_prefix(count);
  }
}

void DiskFile::truncate(int64_t bytes) {
  if (ftruncate(descriptor_, bytes) != 0) {
    throw DiskError("write", path_, errno);
  }
}

void DiskFile::sync() {
  if (fsync(descriptor_) != 0 && errno != EINVAL) {  // some file systems cannot, for a folder
    throw DiskError("write", path_, errno);
  }
}

// Where the file system has no locks, there is nothing to go by.
bool DiskFile::try_lock() {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

Provisional::~Provisional() {
  if (!path_.empty()) {
    std::remove(path_.c_str());
  }
}

void write_atomically(const std::string& path, std::string_view bytes) {
  const std::string draft_path = path + std::string(kDraftSuffix);
  Provisional provisional(draft_path);
  {
    DiskFile draft(draft_path, DiskFile::Mode::kReplace);
    draft.append(bytes);
    draft.sync();
  }
  if (std::rename(draft_path.c_str(), path.c_str()) != 0) {
    throw DiskError("write", path, errno);
  }
  provisional.keep();
  DiskFile(path.substr(0, path.rfind('/') + 1) + ".", DiskFile::Mode::kRead).sync();
}

}  // namespace sapwood
