// Turns values into the bytes of a message and back. All hosts run the same version of Sapwood, so
// plain structs travel as they lie in memory. Any other type has a `fields` that ties its members.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/check.h"

namespace sapwood {

using Bytes = std::vector<std::byte>;

namespace wire {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

template <class T>
concept Sequence = requires(T items) { items.resize(items.size()); };

class Writer {
 public:
  template <class... Values>
  explicit Writer(const Values&... values) {
    (write(values), ...);
  }

  template <class T>
  void write(const T& value) {
    if constexpr (Plain<T>) {
      append(std::as_bytes(std::span(&value, 1)));
    } else if constexpr (Sequence<T>) {
      write(value.size());
      if constexpr (Plain<typename T::value_type>) {
        append(std::as_bytes(std::span(value)));
      } else {
        for (const auto& item : value) {
          write(item);
        }
      }
    } else {
      std::apply([this](const auto&... parts) { (this->write(parts), ...); },
                 fields(const_cast<T&>(value)));
    }
  }

  void append(std::span<const std::byte> more) {
    bytes_.insert(bytes_.end(), more.begin(), more.end());
  }
  const Bytes& bytes() const { return bytes_; }

 private:
  Bytes bytes_;
};

class Reader {
 public:
  explicit Reader(Bytes bytes) : bytes_(std::move(bytes)) {}

  template <class T>
  T read() {
    T value{};
    read(value);
    return value;
  }

  template <class T>
  void read(T& value) {
    if constexpr (Plain<T>) {
      fill(std::as_writable_bytes(std::span(&value, 1)));
    } else if constexpr (Sequence<T>) {
      const auto count = read<size_t>();
      SAPWOOD_CHECK(count <= bytes_.size());
      value.resize(count);
      if constexpr (Plain<typename T::value_type>) {
        fill(std::as_writable_bytes(std::span(value)));
      } else {
        for (auto& item : value) {
          read(item);
        }
      }
    } else {
      std::apply([this](auto&... parts) { (this->read(parts), ...); }, fields(value));
    }
  }

  void fill(std::span<std::byte> target) {
    SAPWOOD_CHECK(target.size() <= bytes_.size() - used_);
    if (!target.empty()) {
      std::memcpy(target.data(), &bytes_[used_], target.size());
    }
    used_ += target.size();
  }

 private:
  Bytes bytes_;
  size_t used_ = 0;
};

}  // namespace wire
}  // namespace sapwood
