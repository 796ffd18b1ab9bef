#include "format/random_weight.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace sapwood {
namespace {

constexpr int kChoices = 16;
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr float kLargestInput = 16;

// Eight bytes of valid codes, from random bits.
uint64_t as_codes(const WeightFormat& format, uint64_t bits) {
  if (format.code == Element::kE4M3) {
    return (bits & 0x9f * kEachByte) | 0x40 * kEachByte;  // four exponents, far from NaN
  }
  const uint64_t mask = (1U << element_bits(format.code)) - 1;
  return bits & (format.has_nibbles() ? mask * 0x11 : mask) * kEachByte;
}

// Each block takes one of a few elements, which are encoded once.
class Noise {
 public:
  Noise(const WeightFormat& format, int64_t width, uint64_t seed)
      : format_(format), width_(width), seed_(seed) {
    const auto [mean, deviation] = code_statistics();
    const float step = 1 / (deviation * std::sqrt(static_cast<float>(width)));
    // Under a second level, the first uses the range of its small type.
    const int bits = element_bits(format.scales.element);
    const float scale = format.super_scales ? std::ldexp(1.0F, std::min(bits, 6) - 2) : step;
    // Codes that do not average zero would pull every token the same way, but for signed scales.
    const bool lopsided = !format.zeros && !format.offsets && mean != 0;
    choose(Field::kScales, scale, scale / 2, /*both_signs=*/lopsided);
    choose(Field::kSuperScales, step / scale, step / scale / 4);
    choose(Field::kZeros, mean, 2);
    const float offset = format.super_offsets ? scale : -mean * step;
    choose(Field::kOffsets, offset, offset / 4);
    choose(Field::kSuperOffsets, -mean * step / scale, mean * step / scale / 8);
  }

  void operator()(int64_t first_row, int64_t rows, const FieldPointers& out) const {
    for (const Field field : kFields) {
      const Grid grid = format_.grid(field);
      const int64_t bytes = format_.row_bytes(field, width_);
      for (int64_t row = 0; grid && row < rows; ++row) {
        const int64_t run = grid.rows == Grid::kAll ? 0 : (first_row + row) / grid.rows;
        const uint64_t seed = random_bits(seed_, run * kFields.size() + static_cast<int>(field));
        const std::span target(out[field] + row * bytes, bytes);
        field == Field::kCodes ? draw_codes(seed, target) : draw_blocks(field, seed, target);
      }
    }
  }

 private:
  std::pair<float, float> code_statistics() const {
    std::array<uint8_t, 256> codes{};
    std::array<float, 256> values{};
    for (size_t bits = 0; bits < codes.size(); ++bits) {
      codes[bits] = as_codes(format_, bits) & (format_.has_nibbles() ? 15 : 255);
    }
    decode_elements(format_.code, codes.data(), values);
    const float mean = std::reduce(values.begin(), values.end()) / 256;
    const float square = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
    return {mean, std::sqrt(square / 256 - mean * mean)};
  }

  void choose(Field field, float middle, float spread, bool both_signs = false) {
    if (const Grid grid = format_.grid(field)) {
      std::array<float, kChoices> values{};
      for (int index = 0; index < kChoices; ++index) {
        values[index] = middle + spread * (2 * static_cast<float>(index) / (kChoices - 1) - 1);
        values[index] *= both_signs && index % 2 == 1 ? -1 : 1;
      }
      encode_elements(values, grid.element, choices_[static_cast<int>(field)].data());
    }
  }

  void draw_codes(uint64_t seed, std::span<uint8_t> out) const {
    const uint64_t forced = as_codes(format_, 0);
    const uint64_t kept = as_codes(format_, ~uint64_t{0});
    const auto word = [&](size_t index) { return (random_bits(seed, index) & kept) | forced; };
    for (size_t index = 0; index < out.size() / 8; ++index) {
      const uint64_t codes = word(index);
      std::memcpy(&out[8 * index], &codes, 8);
    }
    const uint64_t last = word(out.size() / 8);
    std::memcpy(out.data() + out.size() / 8 * 8, &last, out.size() % 8);
  }

  void draw_blocks(Field field, uint64_t seed, std::span<uint8_t> out) const {
    const size_t size = ceil_div(element_bits(format_.grid(field).element), 8);
    const uint8_t* choices = choices_[static_cast<int>(field)].data();
    uint64_t bits = 0;
    for (size_t block = 0; block * size < out.size(); ++block, bits /= kChoices) {
      bits = block % 16 == 0 ? random_bits(seed, block) : bits;
      for (size_t byte = 0; byte < size; ++byte) {
        out[block * size + byte] = choices[bits % kChoices * size + byte];
      }
    }
  }

  WeightFormat format_;
  int64_t width_;
  uint64_t seed_;
  std::array<std::array<uint8_t, kChoices * sizeof(float)>, kFields.size()> choices_{};
};

}  // namespace

WeightSource random_weight(std::string name, Shape shape, const WeightFormat& format,
                           uint64_t seed) {
  QuantizedWeight weight{.format = format, .read = Noise(format, shape.back(), seed)};
  if (format.inputs.is_static) {
    weight.input_scale = kLargestInput / (format.inputs.element == Element::kI8 ? 127.0F : 448.0F);
  }
  return WeightSource::from_quantized(std::move(name), std::move(shape), std::move(weight));
}

}  // namespace sapwood
