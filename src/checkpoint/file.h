// An open regular file. Every failure throws a StartupError that names it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace sapwood {

class File {
 public:
  enum class Mode { kRead, kAppend };  // kAppend creates the file, and can read it too

  File(std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int64_t bytes() const;
  int64_t modified_nanoseconds() const;  // since the epoch

  // Both fill the whole range, and are safe to call from many threads.
  void read(int64_t offset, std::span<std::byte> out) const;
  std::string read_string(int64_t offset, int64_t count) const;

  void append(std::string_view bytes);
  void clear();
  void flush_to_disk();

  // Takes the advisory lock, which closing releases. False if someone else holds it.
  bool try_lock();

 private:
  [[noreturn]] void fail(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
};

// Whether a name from a checkpoint or a hub stays inside the folder that it is joined to.
bool stays_inside_folder(std::string_view name);

}  // namespace sapwood
