#include "layers/rearrange.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace sapwood {
namespace {

// Noise is as good in any order, and a device can draw it in place.
WeightSource rearranged(const WeightSource& source, Shape shape, WeightSource::Reader read,
                        uint64_t salt) {
  if (source.noise) {
    RandomFill fill = *source.noise;
    fill.seed = random_bits(fill.seed, salt);
    return WeightSource::from_noise(source.name, std::move(shape), fill);
  }
  return {source.name, source.dtype, std::move(shape), std::move(read)};
}

}  // namespace

RowOrder& RowOrder::append(int first, int count) {
  return append_rotary(first, count, /*interleaved=*/false);
}

RowOrder& RowOrder::append_rotary(int first, int count, bool interleaved) {
  const int pairs = count / 2;
  for (int index = 0; index < count; ++index) {
    rows_.push_back(first + (interleaved ? index % pairs * 2 + index / pairs : index));
  }
  return *this;
}

WeightSource RowOrder::pick(const WeightSource& source) const {
  const int64_t row_bytes = source.elements() / source.shape.front() * element_bytes(source.dtype);
  const auto read = [read = source.read, rows = rows_, row_bytes](int64_t offset,
                                                                  std::span<std::byte> out) {
    while (!out.empty()) {
      const int64_t first = offset / row_bytes;
      const int64_t end = ceil_div(offset + std::ssize(out), row_bytes);
      int64_t run_end = first + 1;
      while (run_end < end && rows[run_end] == rows[run_end - 1] + 1) {
        ++run_end;
      }
      const int64_t bytes = std::min<int64_t>(std::ssize(out), run_end * row_bytes - offset);
      read(rows[first] * row_bytes + offset % row_bytes, out.first(bytes));
      offset += bytes;
      out = out.subspan(bytes);
    }
  };
  Shape shape = source.shape;
  shape.front() = std::ssize(rows_);
  return rearranged(source, std::move(shape), read, rows_.front());
}

WeightSource transposed(const WeightSource& matrix) {
  const auto read = [matrix](int64_t offset, std::span<std::byte> out) {
    const int64_t bytes = element_bytes(matrix.dtype);
    const int64_t rows = matrix.rows();
    std::vector<std::byte> whole(matrix.elements() * bytes);
    matrix.read(0, whole);
    for (int64_t done = 0; done < std::ssize(out); done += bytes) {
      const int64_t index = (offset + done) / bytes;
      std::memcpy(&out[done], &whole[(index % rows * matrix.columns() + index / rows) * bytes],
                  bytes);
    }
  };
  return rearranged(matrix, {matrix.columns(), matrix.rows()}, read, 0);
}

}  // namespace sapwood
