// Files that must survive a crash. Every failure throws a DiskError.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

namespace sapwood {

class DiskError : public std::system_error {
 public:
  // "cannot `action` `path`: ", and the text of `code`, an errno.
  DiskError(std::string_view action, std::string_view path, int code);
};

class DiskFile {
 public:
  enum class Mode : uint8_t {
    kRead,     // a folder too
    kExtend,   // creates the file, or keeps what it holds
    kReplace,  // creates the file, or empties it
  };

  DiskFile(std::string path, Mode mode);
  DiskFile(const DiskFile&) = delete;
  DiskFile& operator=(const DiskFile&) = delete;
  ~DiskFile();

  // Appends `bytes` bytes to `out`, or fewer at the end of the file, and returns how many.
  size_t read(int64_t offset, size_t bytes, std::string& out) const;
  void append(std::string_view bytes);
  void truncate(int64_t bytes);
  // Returns once what was written would survive a loss of power.
  void sync();
  // Fails if another process has the lock. It lasts until the file is closed or the process dies.
  bool try_lock();

 private:
  std::string path_;
  int descriptor_;
};

// Removes a file unless it is kept, so that what fails half way takes no room on a full disk.
class Provisional {
 public:
  explicit Provisional(std::string path) : path_(std::move(path)) {}
  Provisional(const Provisional&) = delete;
  Provisional& operator=(const Provisional&) = delete;
  ~Provisional();

  void keep() { path_.clear(); }

 private:
  std::string path_;
};

inline constexpr std::string_view kDraftSuffix = ".draft";

// After a crash, `path` holds all that it held or all of `bytes`, and a draft may lie beside it.
void write_atomically(const std::string& path, std::string_view bytes);

}  // namespace sapwood
