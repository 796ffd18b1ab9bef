// Hands out one block of memory as a stack. The same requests always get the same addresses, which
// is what lets a graph be replayed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/check.h"
#include "format/tensor.h"

namespace sapwood {

class Arena {
 public:
  static constexpr int kAlignmentBytes = 256;

  // An arena with no memory gives null addresses, and measures what a real one would need.
  Arena() = default;
  Arena(std::byte* memory, int64_t bytes) : memory_(memory), capacity_bytes_(bytes) {}

  bool only_measures() const { return memory_ == nullptr; }
  int64_t used_bytes() const { return used_bytes_; }
  int64_t peak_bytes() const { return peak_bytes_; }

  template <class T>
  T* allocate(int64_t count) {
    const int64_t offset = round_up(used_bytes_, kAlignmentBytes);
    used_bytes_ = offset + count * static_cast<int64_t>(sizeof(T));
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    if (only_measures()) {
      return nullptr;
    }
    SAPWOOD_CHECK(used_bytes_ <= capacity_bytes_);
    return reinterpret_cast<T*>(memory_ + offset);
  }

  Tensor allocate(DType dtype, int rows, int columns) {
    const int64_t bytes = int64_t{rows} * columns * element_bytes(dtype);
    return Tensor::dense(allocate<std::byte>(bytes), dtype, rows, columns);
  }

  // Frees all that was allocated since `used_bytes()` had this value.
  void rewind(int64_t used_bytes) {
    SAPWOOD_CHECK(used_bytes <= used_bytes_);
    used_bytes_ = used_bytes;
  }

 private:
  std::byte* memory_ = nullptr;
  int64_t capacity_bytes_ = 0;
  int64_t used_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace sapwood
