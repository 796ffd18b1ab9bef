// Weights made of parts of other weights. Nothing is read until a back end asks for it. A view of a
// quantized weight stays quantized if its blocks allow that, and a view of noise stays noise.
#pragma once

#include <cstdint>
#include <vector>

#include "format/weight.h"

namespace sapwood {

// Part of a matrix, or of a tensor seen as one. Rows that overhang it hold zeros; columns that
// overhang it hold zeros too, or in a quantized weight some finite values.
struct WeightWindow {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
};

// The fewest columns with a scale of their own that kernels take.
inline constexpr int kLeastGroupColumns = 16;

// A quantized weight that is cut within its blocks gets smaller ones. It is dequantized, with a
// warning, if those would be too small, or if its columns are cut and it has an activation order.
WeightSource cut(const WeightSource& whole, const WeightWindow& window);
WeightSource cut_rows(const WeightSource& whole, int64_t first, int64_t count);

// Both count along the first dimension, whatever others there are.
WeightSource slice(const WeightSource& whole, int64_t first, int64_t count);
WeightSource pick(const WeightSource& whole, std::vector<int> indices);

// Of a small matrix: each read takes all of it.
WeightSource transposed(const WeightSource& matrix);

// A quantized weight as it is stored, whatever inputs and outputs its columns and rows have.
WeightSource in_stored_order(const WeightSource& source);

// The same values, with no codes.
WeightSource dequantized(WeightSource source);

}  // namespace sapwood
