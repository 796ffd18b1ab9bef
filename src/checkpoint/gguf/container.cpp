#include "checkpoint/gguf/container.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/text_file.h"
#include "checkpoint/gguf/gguf.h"

namespace sapwood::gguf {
namespace {

constexpr uint32_t kMaxDimensions = 4;
constexpr uint64_t kMaxMetadata = 1 << 14;
constexpr uint64_t kMaxItems = 1 << 24;

enum ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

// Reads the header from front to back. No count in it is believed beyond the end of the file.
class Cursor {
 public:
  explicit Cursor(const File& file) : file_(file), size_(file.bytes()) {}

  int64_t offset() const { return offset_; }

  // The result lasts until the next call.
  std::string_view take(uint64_t bytes) {
    constexpr int64_t kChunkBytes = 1 << 20;
    if (bytes > static_cast<uint64_t>(size_ - offset_)) {
      fail("is cut short: its header ends after the file does");
    }
    const auto count = static_cast<int64_t>(bytes);
    if (offset_ + count > buffer_offset_ + std::ssize(buffer_)) {
      buffer_ = file_.read_string(offset_, std::min(size_ - offset_, std::max(count, kChunkBytes)));
      buffer_offset_ = offset_;
    }
    offset_ += count;
    return std::string_view(buffer_).substr(offset_ - count - buffer_offset_, count);
  }

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  uint64_t count(uint64_t limit, std::string_view things) {
    const auto value = number<uint64_t>();
    if (value > limit) {
      fail(format("is damaged: it claims {} {}", value, things));
    }
    return value;
  }

  Json value(uint32_t type, int depth = 0) {
    switch (type) {
        // clang-format off
      case kU8: return number<uint8_t>();
      case kI8: return number<int8_t>();
      case kU16: return number<uint16_t>();
      case kI16: return number<int16_t>();
      case kU32: return number<uint32_t>();
      case kI32: return number<int32_t>();
      case kU64: case kI64: return number<int64_t>();
      case kF32: return double{number<float>()};
      case kF64: return number<double>();
      case kBool: return number<uint8_t>() != 0;
      case kString: return text();
      case kArray: return array(depth);
      default: fail(format("is damaged: it has a value of type {}", type));
        // clang-format on
    }
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw StartupError("{} {}", file_.path().string(), problem);
  }

 private:
  Json array(int depth) {
    if (depth >= Json::kMaxDepth) {
      fail("is damaged: its lists nest too deeply");
    }
    const auto type = number<uint32_t>();
    Json::Array items;
    const uint64_t length = count(spare_items_, "items in a list");
    spare_items_ -= length;
    for (uint64_t left = length; left > 0; --left) {
      items.push_back(value(type, depth + 1));
    }
    return items;
  }

  const File& file_;
  int64_t size_;
  int64_t offset_ = 0;
  std::string buffer_;
  int64_t buffer_offset_ = 0;
  uint64_t spare_items_ = kMaxItems;  // of all lists together: a byte there is a whole value here
};

void check_signature(Cursor& cursor, const File& file) {
  const std::string start = file.read_string(0, std::min<int64_t>(file.bytes(), 32));
  refuse_lfs_pointer(start, file.path().string());
  if (!start.starts_with("GGUF")) {
    cursor.fail("is a file, but not in GGUF format; give the folder that holds config.json");
  }
  cursor.take(4);
  if (const auto version = cursor.number<uint32_t>(); version != 2 && version != 3) {
    cursor.fail(format("has GGUF version {}; little-endian files of versions 2 and 3 are supported",
                       version));
  }
}

TensorEntry read_entry(Cursor& cursor, const std::string& name) {
  constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max();
  constexpr int64_t kMaxBytes = int64_t{1} << 56;
  const auto dimensions = cursor.number<uint32_t>();
  if (dimensions == 0 || dimensions > kMaxDimensions) {
    cursor.fail(format("is damaged: tensor {} has {} dimensions", name, dimensions));
  }
  TensorEntry entry{.shape = Shape(dimensions)};
  int64_t elements = 1;
  for (auto size = entry.shape.rbegin(); size != entry.shape.rend(); ++size) {
    *size = cursor.number<int64_t>();
    if (*size <= 0 || *size > std::min(kMaxSize, kMaxBytes / elements)) {
      cursor.fail(format("is damaged: tensor {} has a dimension of {}", name, *size));
    }
    elements *= *size;
  }
  entry.type = cursor.number<uint32_t>();
  entry.offset = static_cast<int64_t>(cursor.count(kMaxBytes, "bytes before tensor " + name));
  return entry;
}

}  // namespace

bool is_model_file(const std::filesystem::path& model) {
  std::error_code ignored;
  return is_regular_file(model, ignored);
}

Container::Container(const std::filesystem::path& path) : file(path, File::Mode::kRead) {
  Cursor cursor(file);
  check_signature(cursor, file);
  const uint64_t tensor_count = cursor.count(kMaxItems, "tensors");
  for (uint64_t left = cursor.count(kMaxMetadata, "keys"); left > 0; --left) {
    const std::string key = cursor.text();
    metadata.set(key, cursor.value(cursor.number<uint32_t>()));
  }
  if (const Json& parts = metadata["split.count"]; parts.is_integer() && parts.as_integer() > 1) {
    cursor.fail("is one part of a split model; join the parts with `llama-gguf-split --merge`");
  }
  for (uint64_t index = 0; index < tensor_count; ++index) {
    const std::string name = cursor.text();
    if (!tensors.emplace(name, read_entry(cursor, name)).second) {
      cursor.fail(format("is damaged: it has two tensors named {}", name));
    }
  }
  const Json& stated = metadata["general.alignment"];
  const int64_t alignment = stated.is_integer() ? stated.as_integer() : 32;
  if (alignment <= 0 || alignment > 1 << 30 || !std::has_single_bit<uint64_t>(alignment)) {
    cursor.fail(format("is damaged: its general.alignment is {}", alignment));
  }
  for (auto& [name, entry] : tensors) {
    if (entry.offset % alignment != 0) {
      cursor.fail(format("is damaged: tensor {} does not start at a multiple of {} bytes", name,
                         alignment));
    }
    entry.offset += round_up(cursor.offset(), alignment);
  }
}

}  // namespace sapwood::gguf
