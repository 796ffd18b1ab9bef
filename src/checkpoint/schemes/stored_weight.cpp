#include "checkpoint/schemes/stored_weight.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace sapwood {
namespace {

constexpr std::string_view kWeight = "weight";

int64_t product(std::span<const int64_t> sizes) {
  int64_t total = 1;
  for (const int64_t size : sizes) {
    total = __builtin_mul_overflow(total, size, &total) ? -1 : total;
  }
  return total;
}

int type_bytes(std::string_view type) {
  return type.ends_with("64") ? 8 : type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
}

}  // namespace

struct TensorCache::Entry {
  std::string name;
  int64_t size = 0;
  std::mutex mutex;
  Bytes bytes;
};

TensorCache::Bytes TensorCache::get(const RawTensor& tensor) {
  constexpr size_t kLeastEntries = 8;
  constexpr size_t kMostEntries = 128;
  constexpr int64_t kBudgetBytes = 128 << 20;
  std::shared_ptr<Entry> entry;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, tensor.name, &Entry::name);
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.push_front(std::make_shared<Entry>());
      entries_.front()->name = tensor.name;
      entries_.front()->size = tensor.bytes;
      bytes_ += tensor.bytes;
    }
    entry = entries_.front();
    while (entries_.size() > (bytes_ > kBudgetBytes ? kLeastEntries : kMostEntries)) {
      bytes_ -= entries_.back()->size;
      entries_.pop_back();
    }
  }
  const std::lock_guard lock(entry->mutex);
  if (!entry->bytes) {
    auto bytes = std::make_unique_for_overwrite<uint8_t[]>(tensor.bytes);
    tensor.read(0, std::as_writable_bytes(std::span(bytes.get(), tensor.bytes)));
    entry->bytes = std::move(bytes);
  }
  return entry->bytes;
}

int64_t StoredPart::elements() const {
  return product(shape);
}

void StoredPart::read_bytes(int64_t offset, int64_t count, uint8_t* out) const {
  read(offset, std::as_writable_bytes(std::span(out, count)));
}

Element StoredPart::scale_element() const {
  constexpr std::pair<std::string_view, Element> kElements[] = {
      {"F32", Element::kF32},      {"F16", Element::kF16},      {"BF16", Element::kBF16},
      {"F8_E4M3", Element::kE4M3}, {"F8_E8M0", Element::kE8M0}, {"U8", Element::kE8M0}};
  for (const auto& [spelling, element] : kElements) {
    if (type == spelling) {
      return element;
    }
  }
  refuse(format("is stored as {}, which is no type of a scale", type));
}

std::vector<float> StoredPart::floats() const {
  std::vector<uint8_t> stored(bytes);
  read_bytes(0, bytes, stored.data());
  std::vector<float> values(elements());
  decode_elements(scale_element(), stored.data(), values);
  return values;
}

void StoredPart::require_shape(const Shape& expected) const {
  if (shape != expected) {
    refuse(format("has shape {}, but the config implies {}", format_shape(shape),
                  format_shape(expected)));
  }
}

void StoredPart::refuse(std::string_view problem) const {
  throw StartupError("tensor {} in {} {}", name, file, problem);
}

StoredWeight::StoredWeight(const SafetensorsFiles& files, std::shared_ptr<TensorCache> cache,
                           std::string name, Shape shape)
    : files_(files), cache_(std::move(cache)), name_(std::move(name)), shape_(std::move(shape)) {}

int64_t StoredWeight::rows() const {
  return product(shape_) / columns();
}

Shape StoredWeight::with_columns(int64_t columns) const {
  Shape shape = shape_;
  shape.back() = columns;
  return shape;
}

bool StoredWeight::has(std::string_view key) const {
  return files_.has(tensor_name(key));
}

bool StoredWeight::has(std::string_view key, Types types) const {
  return has(key) && std::ranges::count(types, files_.raw(tensor_name(key)).type) > 0;
}

StoredPart StoredWeight::part(std::string_view key, Types types) const {
  StoredPart part{files_.raw(tensor_name(key)), cache_};
  if (std::ranges::count(types, part.type) == 0) {
    const std::vector<std::string> names(types.begin(), types.end());
    part.refuse(format("is stored as {}, but its scheme has {}", part.type, join(names, " or ")));
  }
  if (part.elements() <= 0 || part.bytes / type_bytes(part.type) != part.elements() ||
      part.bytes % type_bytes(part.type) != 0) {
    part.refuse(format("has {} bytes, which does not fit {} of shape {}", part.bytes, part.type,
                       format_shape(part.shape)));
  }
  return part;
}

StoredPart StoredWeight::part(std::string_view key, Types types, const Shape& shape) const {
  StoredPart found = part(key, types);
  found.require_shape(shape);
  return found;
}

StoredPart StoredWeight::scales(std::string_view key) const {
  return part(key, {"F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8"});
}

StoredWeight StoredWeight::sibling(std::string_view module) const {
  const size_t parent = name_.rfind('.', name_.rfind('.') - 1);
  return {files_, cache_, format("{}.{}.{}", name_.substr(0, parent), module, kWeight), shape_};
}

std::string StoredWeight::tensor_name(std::string_view key) const {
  if (name_.ends_with(".weight")) {
    return name_.substr(0, name_.size() - kWeight.size()).append(key);
  }
  return key.starts_with(kWeight) ? name_ + std::string(key.substr(kWeight.size()))
                                  : format("{}_{}", name_, key);
}

}  // namespace sapwood
