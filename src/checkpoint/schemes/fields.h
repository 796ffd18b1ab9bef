// The layouts that many schemes share, each as a reader of one field of a weight.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "checkpoint/schemes/stored_weight.h"

namespace sapwood {

using FieldReader = std::function<void(int64_t first_row, int64_t rows, uint8_t* out)>;

// A weight, put together field by field.
struct WeightParts {
  void set_codes(Element code, FieldReader read);
  void set(Field field, Grid grid, FieldReader read);
  QuantizedWeight finish() &&;

  QuantizedWeight weight;  // but for `read`
  std::array<FieldReader, kFields.size()> readers;
};

// A tensor that is laid out as the field is handed over. Each byte is XORed with `flip`.
FieldReader stored_rows(StoredPart part, int64_t row_bytes, uint8_t flip = 0);

// A tensor of [blocks, rows] elements.
FieldReader transposed_rows(StoredPart part);

// Integers of `bits` bits lie end to end, from the low bits of the first byte on.
void unpack_bits(const uint8_t* stream, int bits, int64_t first, std::span<uint8_t> out);

// Unsigned codes of this width. Those of 8 bits are handed over signed, with their top bit flipped.
Element integer_code(int bits);
constexpr uint8_t integer_flip(int bits) {
  return bits == 8 ? 0x80 : 0;
}

// Turns a reader of rows of `stream_bytes`, each such a stream, into a reader of codes.
FieldReader unpacked_rows(FieldReader streams, int64_t stream_bytes, int bits, int64_t width);

// Sets a field of scales from a tensor, whose shape tells whether it has one for each matrix, row,
// group or block. `block` is the size that the config states, if any. With `inverse`, the tensor
// holds divisors.
void read_scales(const StoredWeight& stored, const StoredPart& scales, Field field,
                 WeightParts& parts, Grid block = {}, bool inverse = false);

// Sets how inputs are quantized. They are static only if the module has an "input_scale".
void read_inputs(const StoredWeight& stored, InputFormat inputs, QuantizedWeight& weight);

// One byte a code in "weight", times "weight_scale" or "weight_scale_inv", which is a factor too.
bool holds_byte_codes(const StoredWeight& stored);
WeightParts read_byte_codes(const StoredWeight& stored, InputFormat inputs, Grid block = {});

// Two E2M1 codes a byte, with a scale for each `group` of them.
WeightParts read_e2m1(const StoredWeight& stored, std::string_view codes_key, int group);

// The columns of a group, given the groups in a row and the size that the config states.
int group_columns(const StoredPart& scales, int64_t width, int64_t groups, int stated);

// GPTQ's activation order: `indices` has the group of each input. Sorts the columns by group.
void sort_by_group(const StoredPart& indices, int64_t width, WeightParts& parts);

}  // namespace sapwood
