#include "format/quantizer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "format/e4m3.h"

namespace sapwood {
namespace {

// The bits of magnitudes order as they do, and a maximum of integers needs no care for NaN.
float largest_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7fffffff);
  }
  return std::bit_cast<float>(largest);
}

// A power of two is rounded so that up to 7 steps of E2M1 come to 6: clipping the largest value a
// little costs less than doubling the step of all the others.
float choose_scale(const WeightFormat& format, float largest) {
  if (format.scales.element == Element::kE8M0) {
    return std::exp2(std::ceil(std::log2(largest / 7)));
  }
  return largest / (format.code == Element::kE4M3 ? kLargestE4M3 : 127);
}

void quantize_row(const WeightFormat& format, std::span<float> values, const FieldPointers& out) {
  const int64_t width = std::ssize(values);
  const int64_t columns = format.scales.block_columns(width);
  const int scale_bytes = element_bits(format.scales.element) / 8;
  for (int64_t first = 0; first < width; first += columns) {
    const std::span block = values.subspan(first, std::min(columns, width - first));
    uint8_t* stored = out[Field::kScales] + first / columns * scale_bytes;
    float scale = choose_scale(format, largest_magnitude(block));
    encode_elements({&scale, 1}, format.scales.element, stored);
    decode_elements(format.scales.element, stored, {&scale, 1});
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    std::ranges::for_each(block, [=](float& value) { value *= inverse; });
  }
  std::vector<uint8_t> codes(width);
  encode_elements(values, format.code, codes.data());
  pack_codes(format, codes, out[Field::kCodes]);
}

}  // namespace

WeightSource quantize(const WeightSource& source, const WeightFormat& format) {
  SAPWOOD_CHECK(format.scales.rows == 1 && !format.zeros && !format.offsets &&
                !format.super_scales);
  const auto read = [source, format](int64_t first, int64_t rows, const FieldPointers& out) {
    constexpr int64_t kBandRows = 16;
    const int64_t width = source.columns();
    std::vector<float> band(std::min(rows, kBandRows) * width);
    for (int64_t row = 0; row < rows; ++row) {
      if (row % kBandRows == 0) {
        const int64_t count = std::min(kBandRows, rows - row) * width;
        source.read_as(DType::kF32, (first + row) * width, count, band.data());
      }
      quantize_row(format, std::span(band).subspan(row % kBandRows * width, width),
                   out.skip(format, width, row));
    }
  };
  return WeightSource::from_quantized(source.name, source.shape, {.format = format, .read = read});
}

}  // namespace sapwood
