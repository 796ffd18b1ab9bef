// A quantized weight on its way to a back end, and what its codes mean.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "format/weight_format.h"

namespace sapwood {

// Where each field of some rows lies: row-major, at `WeightFormat::row_bytes` a row.
struct FieldPointers {
  uint8_t*& operator[](Field field) { return pointers[static_cast<int>(field)]; }
  uint8_t* operator[](Field field) const { return pointers[static_cast<int>(field)]; }

  // Of the same matrix, `rows` rows further on.
  FieldPointers skip(const WeightFormat& format, int64_t width, int64_t rows) const;

  std::array<uint8_t*, kFields.size()> pointers{};
};

struct QuantizedWeight {
  // Fills every field that the format has, for any range of rows. Safe to call from many threads,
  // and fastest with 16 rows or more. Throws a StartupError if the file fails.
  using Reader = std::function<void(int64_t first_row, int64_t rows, const FieldPointers& out)>;

  WeightFormat format;
  Reader read;
  // If not empty, stored column j meets input `input_order[j]` (GPTQ's activation order).
  std::vector<int32_t> input_order;
  float input_scale = 0;  // with static inputs: input = code * input_scale
  // If not 0, a dynamic scale of the inputs need not cover more than this magnitude.
  float input_ceiling = 0;
  // What transposing makes of an input order: stored row i gives output `output_order[i]`. Only a
  // head product takes such a weight.
  std::vector<int32_t> output_order;
};

// Memory for the fields of some rows. Reuse one to save allocations.
class QuantizedRows {
 public:
  void resize(const WeightFormat& format, int64_t rows, int64_t width);
  void read(const QuantizedWeight& weight, int64_t first_row, int64_t rows, int64_t width);

  const FieldPointers& fields() const { return fields_; }
  FieldPointers row(int64_t index) const { return fields_.skip(format_, width_, index); }

 private:
  WeightFormat format_;
  int64_t width_ = 0;
  std::vector<uint8_t> bytes_;
  FieldPointers fields_;
};

// Between codes as they are handed over and codes of one byte each.
void unpack_codes(const WeightFormat& format, const uint8_t* codes, std::span<uint8_t> out);
void pack_codes(const WeightFormat& format, std::span<const uint8_t> codes, uint8_t* out);

// The meaning of a quantized row, which every kernel is tested against. `out` is in the order of
// the inputs, so `input_order` is undone.
void dequantize_row(const WeightFormat& format, const FieldPointers& row,
                    std::span<const int32_t> input_order, std::span<float> out);

}  // namespace sapwood
