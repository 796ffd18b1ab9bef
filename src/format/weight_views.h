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

WeightSource cut(const WeightSource& whole, const WeightWindow& window);
WeightSource cut_rows(const WeightSource& whole, int64_t first, int64_t count);

// Both count along the first dimension, whatever others there are.
WeightSource slice(const WeightSource& whole, int64_t first, int64_t count);
WeightSource pick(const WeightSource& whole, std::vector<int> indices);

// Of a small matrix: each read takes all of it.
WeightSource transposed(const WeightSource& matrix);

// A quantized weight with its columns as they are stored, whatever inputs they meet.
WeightSource in_stored_order(const WeightSource& source);

// The same values, with no codes.
WeightSource dequantized(WeightSource source);

}  // namespace sapwood
