#include "format/weight.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>

#include "base/strings.h"

namespace sapwood {

WeightSource WeightSource::from_noise(std::string name, Shape shape, RandomFill fill) {
  const auto read = [fill](int64_t offset, std::span<std::byte> out) {
    auto* values = reinterpret_cast<uint16_t*>(out.data());
    for (size_t index = 0; index < out.size() / 2; ++index) {
      values[index] = float_to_bf16(fill.at(offset / 2 + index));
    }
  };
  return {std::move(name), DType::kBF16, std::move(shape), read, fill};
}

WeightSource WeightSource::from_values(std::string name, Shape shape, std::vector<float> values) {
  const auto shared = std::make_shared<std::vector<float>>(std::move(values));
  const auto read = [shared](int64_t offset, std::span<std::byte> out) {
    std::memcpy(out.data(), shared->data() + offset / sizeof(float), out.size());
  };
  return {std::move(name), DType::kF32, std::move(shape), read};
}

WeightSource WeightSource::from_quantized(std::string name, Shape shape, QuantizedWeight weight) {
  const auto shared = std::make_shared<const QuantizedWeight>(std::move(weight));
  const auto read = [shared, width = shape.back()](int64_t offset, std::span<std::byte> out) {
    constexpr int64_t kBandRows = 64;
    const int64_t row_bytes = width * int64_t{sizeof(float)};
    std::vector<float> values(width);
    QuantizedRows band;
    while (!out.empty()) {
      const int64_t first = offset / row_bytes;
      const int64_t rows =
          std::min(kBandRows, ceil_div(offset + std::ssize(out), row_bytes) - first);
      band.read(*shared, first, rows, width);
      for (int64_t row = 0; row < rows; ++row) {
        dequantize_row(shared->format, band.row(row), shared->input_order, values);
        const auto rest = std::as_bytes(std::span(values)).subspan(offset % row_bytes);
        const size_t bytes = std::min(rest.size(), out.size());
        std::memcpy(out.data(), rest.data(), bytes);
        out = out.subspan(bytes);
        offset += static_cast<int64_t>(bytes);
      }
    }
  };
  return {std::move(name), DType::kF32, std::move(shape), read, std::nullopt, shared};
}

int64_t WeightSource::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

void WeightSource::read_as(DType wanted, int64_t first, int64_t count, void* out) const {
  const int stored_bytes = element_bytes(dtype);
  auto* target = static_cast<std::byte*>(out);
  if (wanted == dtype) {
    read(first * stored_bytes, std::span(target, count * stored_bytes));
    return;
  }
  const int64_t block = std::min<int64_t>(count, 65536);
  std::vector<std::byte> stored(block * stored_bytes);
  std::vector<float> wide(block);
  for (int64_t done = 0; done < count; done += block) {
    const std::span values(wide.data(), std::min(block, count - done));
    read((first + done) * stored_bytes, std::span(stored.data(), values.size() * stored_bytes));
    widen(dtype, stored.data(), values);
    narrow(values, wanted, target + done * element_bytes(wanted));
  }
}

std::vector<float> WeightSource::to_floats() const {
  std::vector<float> values(elements());
  read_as(DType::kF32, 0, elements(), values.data());
  return values;
}

std::string format_shape(const Shape& shape) {
  std::vector<std::string> sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), [](int64_t size) { return std::to_string(size); });
  return "[" + join(sizes, ", ") + "]";
}

}  // namespace sapwood
