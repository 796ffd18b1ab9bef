// The tensors that hold one quantized weight, as a scheme's reader sees them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sapwood {

// The tensors that were last needed whole. A row of a transposed tensor is spread over all of it,
// so the threads that load one weight share one copy.
class TensorCache {
 public:
  using Bytes = std::shared_ptr<const uint8_t[]>;

  Bytes get(const RawTensor& tensor);

 private:
  struct Entry;

  std::mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_;  // the latest first
  int64_t bytes_ = 0;
};

struct StoredPart : RawTensor {
  int64_t elements() const;
  void read_bytes(int64_t offset, int64_t count, uint8_t* out) const;
  TensorCache::Bytes whole() const { return cache->get(*this); }

  // These are for scales. Bytes count as E8M0.
  Element scale_element() const;
  std::vector<float> floats() const;

  void require_shape(const Shape& expected) const;
  [[noreturn]] void refuse(std::string_view problem) const;

  std::shared_ptr<TensorCache> cache;
};

// A key names a tensor of the weight's module, such as "qweight". Experts that are stacked have no
// module of their own; for "experts.down_proj", "weight_scale" is "experts.down_proj_scale".
class StoredWeight {
 public:
  using Types = std::initializer_list<std::string_view>;

  StoredWeight(const SafetensorsFiles& files, std::shared_ptr<TensorCache> cache, std::string name,
               Shape shape);

  const std::string& name() const { return name_; }
  const Shape& shape() const { return shape_; }
  int64_t columns() const { return shape_.back(); }
  int64_t matrix_rows() const { return shape_[shape_.size() - 2]; }  // of one expert, in a stack
  int64_t rows() const;
  // The weight's shape with another last dimension.
  Shape with_columns(int64_t columns) const;

  bool has(std::string_view key) const;
  bool has(std::string_view key, Types types) const;

  // These throw a StartupError if the tensor is missing, or has another type or shape.
  StoredPart part(std::string_view key, Types types) const;
  StoredPart part(std::string_view key, Types types, const Shape& shape) const;
  StoredPart scales(std::string_view key) const;

  // The same tensor of a module beside this one.
  StoredWeight sibling(std::string_view module) const;

 private:
  std::string tensor_name(std::string_view key) const;

  const SafetensorsFiles& files_;
  std::shared_ptr<TensorCache> cache_;
  std::string name_;
  Shape shape_;
};

}  // namespace sapwood
