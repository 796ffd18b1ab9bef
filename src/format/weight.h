// A weight on its way from a checkpoint to a back end, which reads it once and packs it its own
// way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "format/dtype.h"
#include "format/quantized.h"

namespace sapwood {

using Shape = std::vector<int64_t>;

// Uniform noise in [mean - spread, mean + spread], in place of a checkpoint's values.
struct RandomFill {
  uint64_t seed = 0;
  float mean = 0;
  float spread = 0;

  constexpr float at(uint64_t index) const {
    return mean + spread * (static_cast<float>(random_bits(seed, index) >> 40) * 0x1p-23F - 1);
  }
};

struct WeightSource {
  // Fills `out` with the row-major bytes from `offset` on, in whole elements. Safe to call from
  // many threads. Throws a StartupError if the file fails.
  using Reader = std::function<void(int64_t offset, std::span<std::byte> out)>;

  static WeightSource from_noise(std::string name, Shape shape, RandomFill fill);
  static WeightSource from_values(std::string name, Shape shape, std::vector<float> values);
  // Its `read` dequantizes to float32, so whoever has no use for codes need not know of them.
  static WeightSource from_quantized(std::string name, Shape shape, QuantizedWeight weight);

  int64_t elements() const;
  int64_t rows() const { return elements() / columns(); }
  int64_t columns() const { return shape.back(); }

  // Reads `count` elements from element `first` on, as float32 or bfloat16.
  void read_as(DType wanted, int64_t first, int64_t count, void* out) const;
  std::vector<float> to_floats() const;

  std::string name;
  DType dtype = DType::kBF16;
  Shape shape;
  Reader read;
  std::optional<RandomFill> noise;  // what `read` gives, for a device that can draw it in place
  // Null unless quantized. The parts of a matrix that reaches a back end agree in all but `read`.
  // So do the gates, the ups and the downs of an op's experts, except in their input orders.
  std::shared_ptr<const QuantizedWeight> quantized;
};

// "[4096, 1024]"
std::string format_shape(const Shape& shape);

}  // namespace sapwood
