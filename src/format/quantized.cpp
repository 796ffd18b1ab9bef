#include "format/quantized.h"

#include <algorithm>

namespace sapwood {
namespace {

// Calls `apply(value, element)` for each value with the element of its block.
template <class Apply>
void apply_field(const WeightFormat& format, Field field, const FieldPointers& row,
                 std::span<float> values, Apply apply) {
  const Grid grid = format.grid(field);
  const int64_t width = std::ssize(values);
  std::vector<float> elements(grid.blocks(width));
  if (elements.empty()) {
    return;
  }
  decode_elements(grid.element, row[field], elements);
  const int64_t columns = grid.block_columns(width);
  for (int64_t block = 0; block < std::ssize(elements); ++block) {
    for (float& value :
         values.subspan(block * columns, std::min(columns, width - block * columns))) {
      value = apply(value, elements[block]);
    }
  }
}

}  // namespace

FieldPointers FieldPointers::skip(const WeightFormat& format, int64_t width, int64_t rows) const {
  FieldPointers later = *this;
  for (const Field field : kFields) {
    later[field] += rows * format.row_bytes(field, width);
  }
  return later;
}

void QuantizedRows::resize(const WeightFormat& format, int64_t rows, int64_t width) {
  format_ = format;
  width_ = width;
  const auto field_bytes = [&](Field field) {
    return round_up(rows * format.row_bytes(field, width), 16);
  };
  size_t bytes = 0;
  for (const Field field : kFields) {
    bytes += field_bytes(field);
  }
  bytes_.resize(std::max(bytes_.size(), bytes));
  uint8_t* next = bytes_.data();
  for (const Field field : kFields) {
    fields_[field] = next;
    next += field_bytes(field);
  }
}

void QuantizedRows::read(const QuantizedWeight& weight, int64_t first_row, int64_t rows,
                         int64_t width) {
  resize(weight.format, rows, width);
  weight.read(first_row, rows, fields_);
}

void unpack_codes(const WeightFormat& format, const uint8_t* codes, std::span<uint8_t> out) {
  if (!format.has_nibbles()) {
    std::copy_n(codes, out.size(), out.begin());
    return;
  }
  for (size_t index = 0; index < out.size(); ++index) {
    out[index] = codes[index / 2] >> (index % 2 * 4) & 15;
  }
}

void pack_codes(const WeightFormat& format, std::span<const uint8_t> codes, uint8_t* out) {
  if (!format.has_nibbles()) {
    std::ranges::copy(codes, out);
    return;
  }
  for (size_t pair = 0; pair < codes.size() / 2; ++pair) {
    out[pair] = static_cast<uint8_t>(codes[2 * pair] | codes[2 * pair + 1] << 4);
  }
  if (codes.size() % 2 == 1) {
    out[codes.size() / 2] = codes.back();
  }
}

void dequantize_row(const WeightFormat& format, const FieldPointers& row,
                    std::span<const int32_t> input_order, std::span<float> out) {
  std::vector<uint8_t> codes(out.size());
  unpack_codes(format, row[Field::kCodes], codes);
  decode_elements(format.code, codes.data(), out);
  if (format.zero != 0) {
    std::ranges::for_each(out, [&](float& value) { value -= static_cast<float>(format.zero); });
  }
  apply_field(format, Field::kZeros, row, out, std::minus());
  apply_field(format, Field::kScales, row, out, std::multiplies());
  apply_field(format, Field::kSuperScales, row, out, std::multiplies());
  if (format.offsets) {
    std::vector<float> offsets(out.size());
    apply_field(format, Field::kOffsets, row, offsets, std::plus());
    apply_field(format, Field::kSuperOffsets, row, offsets, std::multiplies());
    std::ranges::transform(out, offsets, out.begin(), std::plus());
  }
  if (!input_order.empty()) {
    const std::vector<float> stored(out.begin(), out.end());
    for (size_t column = 0; column < out.size(); ++column) {
      out[input_order[column]] = stored[column];
    }
  }
}

}  // namespace sapwood
