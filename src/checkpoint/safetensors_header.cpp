#include "checkpoint/safetensors_header.h"

#include <algorithm>

#include "base/json.h"
#include "base/text_file.h"

namespace sapwood {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::optional<DType> weight_dtype(std::string_view stored_type) {
  if (stored_type == "BF16") {
    return DType::kBF16;
  }
  if (stored_type == "F16") {
    return DType::kF16;
  }
  return stored_type == "F32" ? std::optional(DType::kF32) : std::nullopt;
}

// The items of a list of integers, none of them negative.
std::optional<std::vector<int64_t>> counts_in(const Json& list) {
  if (!list.is_array()) {
    return std::nullopt;
  }
  std::vector<int64_t> counts;
  for (const Json& item : list.as_array()) {
    if (!item.is_integer() || item.as_integer() < 0) {
      return std::nullopt;
    }
    counts.push_back(item.as_integer());
  }
  return counts;
}

bool has_exactly(int64_t bytes, const Shape& shape, DType dtype) {
  int64_t needed = element_bytes(dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(needed, size, &needed)) {
      return false;
    }
  }
  return needed == bytes;
}

std::string read_header_text(const File& file) {
  const std::string path = file.path().string();
  refuse_lfs_pointer(file.read_string(0, std::min<int64_t>(file.bytes(), 64)), path);
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    throw StartupError("{} is not a safetensors file: it claims a header of {} bytes", path,
                       length);
  }
  return file.read_string(kLengthBytes, static_cast<int64_t>(length));
}

// The offset of the result counts from the end of the header.
Result<StoredTensor> parse_entry(const Json& entry) {
  const std::optional<Shape> shape = counts_in(entry["shape"]);
  const std::optional<std::vector<int64_t>> range = counts_in(entry["data_offsets"]);
  if (!entry["dtype"].is_string() || !shape || !range || range->size() != 2 ||
      range->front() > range->back()) {
    return invalid("has a malformed entry: {:.200}", entry.dump());
  }
  StoredTensor tensor{.stored_type = entry["dtype"].as_string(),
                      .dtype = weight_dtype(entry["dtype"].as_string()),
                      .shape = *shape,
                      .offset = range->front(),
                      .bytes = range->back() - range->front()};
  if (tensor.dtype && !has_exactly(tensor.bytes, tensor.shape, *tensor.dtype)) {
    return invalid("has {} bytes, which does not fit {} of shape {}", tensor.bytes,
                   tensor.stored_type, format_shape(tensor.shape));
  }
  return tensor;
}

}  // namespace

StoredTensors read_safetensors_header(const File& file) {
  const std::string path = file.path().string();
  const std::string text = read_header_text(file);
  const Result<Json> header = Json::parse(text);
  if (!header || !header->is_object()) {
    throw StartupError("{} is not a safetensors file: its header is no JSON object", path);
  }
  const int64_t data_offset = kLengthBytes + std::ssize(text);
  const int64_t data_bytes = file.bytes() - data_offset;
  StoredTensors tensors;
  for (const auto& [name, entry] : header->as_object()) {
    if (name == "__metadata__") {
      continue;
    }
    Result<StoredTensor> tensor = parse_entry(entry);
    if (!tensor) {
      throw StartupError("{}: tensor {} {}", path, name, tensor.error().message);
    }
    if (const int64_t end = tensor->offset + tensor->bytes; end > data_bytes) {
      throw StartupError("{} is cut short: tensor {} ends {} bytes after the file does", path, name,
                         end - data_bytes);
    }
    tensor->offset += data_offset;
    tensors.emplace(name, *std::move(tensor));
  }
  return tensors;
}

}  // namespace sapwood
