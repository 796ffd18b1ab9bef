// File descriptors: ownership, and I/O that moves all of its bytes or fails with errno set.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <utility>

namespace sapwood::store {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

  // A network file system may report a failed write only here.
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_;
};

using Ranges = std::span<const std::span<std::byte>>;
using Deadline = std::chrono::steady_clock::time_point;

// Those with no offset start at the file's first byte.
bool read_file(int file, Ranges ranges);
bool read_file_at(int file, off_t offset, Ranges ranges);
bool write_file(int file, Ranges ranges);
bool write_file_at(int file, off_t offset, Ranges ranges);

// Neither raises SIGPIPE. `receive_some` gives the bytes that it filled, which are none on failure.
bool send_all(int socket, Ranges ranges, Deadline deadline);
std::span<char> receive_some(int socket, std::span<char> buffer, Deadline deadline);

// For a blocking socket, whose own timeouts apply.
bool send_blocking(int socket, Ranges ranges, int flags);
bool receive_blocking(int socket, Ranges ranges);

// The text of errno.
std::string last_error();

}  // namespace sapwood::store
