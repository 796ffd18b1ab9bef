#include "format/weight_views.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/log.h"

namespace sapwood {
namespace {

constexpr auto kBlockFields = std::span(kFields).subspan<1>();

// Noise is as good in any order, and a device can draw it in place.
WeightSource view_of(const WeightSource& source, Shape shape, WeightSource::Reader read,
                     uint64_t salt) {
  if (source.noise) {
    RandomFill fill = *source.noise;
    fill.seed = random_bits(fill.seed, salt);
    return WeightSource::from_noise(source.name, std::move(shape), fill);
  }
  return {source.name, source.dtype, std::move(shape), std::move(read)};
}

// What a window shows of a grid's promise of equal rows.
int equal_rows_in(const WeightWindow& window, int64_t stored_rows, int equal_rows) {
  const int64_t rows = equal_rows == Grid::kAll ? 0 : std::gcd(equal_rows, window.first_row);
  return static_cast<int>(stored_rows < window.rows ? std::gcd(rows, stored_rows) : rows);
}

int equal_rows_among(std::span<const int> rows, int equal_rows) {
  const auto holds = [&](int run) {
    for (size_t index = 0; index < rows.size(); ++index) {
      if (rows[index] / equal_rows != rows[index - index % run] / equal_rows) {
        return false;
      }
    }
    return true;
  };
  int run = equal_rows;
  while (run > 1 && !holds(run)) {
    run /= 2;
  }
  return run;
}

bool can_cut_at(const QuantizedWeight& weight, int64_t column) {
  return weight.input_order.empty() && column % 2 == 0 &&
         std::ranges::all_of(kBlockFields, [&](Field field) {
           const int columns = weight.format.grid(field).columns;
           return columns == Grid::kAll || column % columns == 0 ||
                  std::gcd(column, columns) % kLeastGroupColumns == 0;
         });
}

// `cut` is `format` with blocks that start at the window's first column.
void copy_columns(const WeightFormat& format, const FieldPointers& row, int64_t width,
                  const WeightWindow& window, const WeightFormat& cut, const FieldPointers& out) {
  for (const Field field : kFields) {
    const int columns = format.grid(field).columns;
    const int64_t wanted = cut.row_bytes(field, window.columns);
    if (const int finer = cut.grid(field).columns; finer != columns) {
      const int64_t bytes = cut.row_bytes(field, finer);
      for (int64_t block = 0; block * bytes < wanted; ++block) {
        const int64_t column = std::min(window.first_column + block * finer, width - 1);
        std::copy_n(row[field] + column / columns * bytes, bytes, out[field] + block * bytes);
      }
      continue;
    }
    const int64_t skipped =
        columns != Grid::kAll ? format.row_bytes(field, window.first_column) : 0;
    const int64_t stored = std::min(wanted, format.row_bytes(field, width) - skipped);
    std::fill_n(std::copy_n(row[field] + skipped, stored, out[field]), wanted - stored, 0);
  }
}

WeightSource cut_quantized(const WeightSource& whole, const WeightWindow& window) {
  const int64_t stored_rows = std::clamp<int64_t>(whole.rows() - window.first_row, 0, window.rows);
  QuantizedWeight part = *whole.quantized;
  for (const Field field : kBlockFields) {
    Grid& grid = part.format.grid_of_blocks(field);
    grid.rows = equal_rows_in(window, stored_rows, grid.rows);
    if (grid.columns != Grid::kAll) {
      grid.columns = static_cast<int>(std::gcd(window.first_column, grid.columns));
    }
  }
  part.read = [weight = whole.quantized, width = whole.columns(), window, stored_rows,
               format = part.format](int64_t first, int64_t rows, const FieldPointers& out) {
    const int64_t stored = std::clamp<int64_t>(stored_rows - first, 0, rows);
    if (stored > 0 && window.first_column == 0 && window.columns == width) {
      weight->read(window.first_row + first, stored, out);
    } else if (stored > 0) {
      QuantizedRows band;
      band.read(*weight, window.first_row + first, stored, width);
      for (int64_t row = 0; row < stored; ++row) {
        copy_columns(weight->format, band.row(row), width, window, format,
                     out.skip(format, window.columns, row));
      }
    }
    for (const Field field : kFields) {
      const int64_t bytes = format.row_bytes(field, window.columns);
      std::fill(out[field] + stored * bytes, out[field] + rows * bytes, 0);
    }
  };
  return WeightSource::from_quantized(whole.name, {window.rows, window.columns}, std::move(part));
}

// Rows that lie close together are read in one piece, whatever their order.
void read_picked(const QuantizedWeight& weight, int64_t width, std::span<const int> rows,
                 FieldPointers out) {
  constexpr size_t kBandRows = 256;
  constexpr size_t kMostRowsReadForOne = 4;
  QuantizedRows band;
  while (!rows.empty()) {
    int least = rows.front();
    int most = least;
    size_t count = 1;
    const auto is_close = [&](int row) {
      const auto span = static_cast<size_t>(std::max(most, row) - std::min(least, row));
      return span < kBandRows && span <= kMostRowsReadForOne * count;
    };
    for (; count < rows.size() && is_close(rows[count]); ++count) {
      least = std::min(least, rows[count]);
      most = std::max(most, rows[count]);
    }
    band.read(weight, least, most - least + 1, width);
    for (const int row : rows.first(count)) {
      copy_columns(weight.format, band.row(row - least), width, {.columns = width}, weight.format,
                   out);
      out = out.skip(weight.format, width, 1);
    }
    rows = rows.subspan(count);
  }
}

WeightSource pick_quantized(const WeightSource& whole, std::vector<int> rows) {
  Shape shape = {std::ssize(rows), whole.columns()};
  QuantizedWeight part = *whole.quantized;
  for (const Field field : kBlockFields) {
    Grid& grid = part.format.grid_of_blocks(field);
    grid.rows = equal_rows_among(rows, grid.rows);
  }
  part.read = [weight = whole.quantized, width = whole.columns(), rows = std::move(rows)](
                  int64_t first, int64_t count, const FieldPointers& out) {
    read_picked(*weight, width, std::span(rows).subspan(first, count), out);
  };
  return WeightSource::from_quantized(whole.name, std::move(shape), std::move(part));
}

// Writes one column of a stored matrix of `height` rows as a row of its transpose.
void copy_column(const WeightFormat& format, const QuantizedRows& stored, int64_t height,
                 int64_t width, int64_t column, const FieldPointers& out) {
  std::vector<uint8_t> codes(height);
  const int64_t row_bytes = format.row_bytes(Field::kCodes, width);
  for (int64_t row = 0; row < height; ++row) {
    const uint8_t* source = stored.fields()[Field::kCodes] + row * row_bytes;
    codes[row] =
        format.has_nibbles() ? source[column / 2] >> (column % 2 * 4) & 15 : source[column];
  }
  pack_codes(format, codes, out[Field::kCodes]);
  for (const Field field : kBlockFields) {
    const Grid grid = format.grid(field);
    const int64_t bytes = ceil_div(element_bits(grid.element), 8);
    const int64_t run = grid.rows == Grid::kAll ? height : grid.rows;
    const int64_t stride = format.row_bytes(field, width);
    const uint8_t* source = stored.fields()[field] + column / grid.block_columns(width) * bytes;
    for (int64_t row = 0; grid && row < height; row += run) {
      std::copy_n(source + row * stride, bytes, out[field] + row / run * bytes);
    }
  }
}

QuantizedWeight transpose_quantized(const WeightSource& matrix) {
  QuantizedWeight turned = *matrix.quantized;
  std::swap(turned.input_order, turned.output_order);
  turned.format.inputs = {};  // they were the inputs of the other side
  for (const Field field : kBlockFields) {
    if (Grid& grid = turned.format.grid_of_blocks(field)) {
      std::swap(grid.rows, grid.columns);
    }
  }
  turned.read = [matrix, format = turned.format](int64_t first, int64_t rows,
                                                 const FieldPointers& out) {
    QuantizedRows stored;
    stored.read(*matrix.quantized, 0, matrix.rows(), matrix.columns());
    for (int64_t row = 0; row < rows; ++row) {
      copy_column(matrix.quantized->format, stored, matrix.rows(), matrix.columns(), first + row,
                  out.skip(format, matrix.rows(), row));
    }
  };
  return turned;
}

}  // namespace

WeightSource cut(const WeightSource& whole, const WeightWindow& window) {
  const bool whole_rows = window.columns == whole.columns() && window.first_column == 0;
  if (whole.quantized && (whole_rows || can_cut_at(*whole.quantized, window.first_column))) {
    return cut_quantized(whole, window);
  }
  if (static std::atomic_flag warned; whole.quantized && !warned.test_and_set()) {
    log_warning(
        "weights that must be cut across their groups of scales, such as {}, are dequantized",
        whole.name);
  }
  const auto read = [whole, window, whole_rows](int64_t offset, std::span<std::byte> out) {
    const int64_t value_bytes = element_bytes(whole.dtype);
    const int64_t row_bytes = whole.columns() * value_bytes;
    // The window is made of runs that are contiguous in the whole: its rows, or all of it.
    const int64_t run_bytes = (whole_rows ? window.rows : 1) * window.columns * value_bytes;
    while (!out.empty()) {
      const int64_t row = window.first_row + offset / run_bytes;
      const int64_t start =
          row * row_bytes + window.first_column * value_bytes + offset % run_bytes;
      const int64_t end = (whole_rows ? whole.rows() : std::min(row + 1, whole.rows())) * row_bytes;
      const int64_t bytes = std::min<int64_t>(out.size(), run_bytes - offset % run_bytes);
      const int64_t stored_bytes = std::clamp<int64_t>(end - start, 0, bytes);
      if (stored_bytes > 0) {
        whole.read(start, out.first(stored_bytes));
      }
      std::ranges::fill(out.subspan(stored_bytes, bytes - stored_bytes), std::byte{});
      out = out.subspan(bytes);
      offset += bytes;
    }
  };
  const uint64_t corner = window.first_row * whole.columns() + window.first_column;
  return view_of(whole, {window.rows, window.columns}, read, corner);
}

WeightSource cut_rows(const WeightSource& whole, int64_t first, int64_t count) {
  return cut(whole, {.first_row = first, .rows = count, .columns = whole.columns()});
}

WeightSource slice(const WeightSource& whole, int64_t first, int64_t count) {
  if (whole.quantized && whole.shape.size() == 2) {
    return cut_rows(whole, first, count);
  }
  const int64_t skipped_bytes =
      first * (whole.elements() / whole.shape.front()) * element_bytes(whole.dtype);
  Shape shape = whole.shape;
  shape.front() = count;
  const auto read = [read = whole.read, skipped_bytes](int64_t offset, std::span<std::byte> out) {
    read(skipped_bytes + offset, out);
  };
  return view_of(whole, std::move(shape), read, first);
}

WeightSource pick(const WeightSource& whole, std::vector<int> indices) {
  if (whole.quantized && whole.shape.size() == 2) {
    return pick_quantized(whole, std::move(indices));
  }
  Shape shape = whole.shape;
  shape.front() = std::ssize(indices);
  const uint64_t salt = indices.front();
  const int64_t row_bytes = whole.elements() / whole.shape.front() * element_bytes(whole.dtype);
  const auto read = [read = whole.read, rows = std::move(indices), row_bytes](
                        int64_t offset, std::span<std::byte> out) {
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
  return view_of(whole, std::move(shape), read, salt);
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
  WeightSource turned = view_of(matrix, {matrix.columns(), matrix.rows()}, read, 0);
  if (matrix.quantized) {
    turned.quantized = std::make_shared<const QuantizedWeight>(transpose_quantized(matrix));
  }
  return turned;
}

WeightSource in_stored_order(const WeightSource& source) {
  QuantizedWeight stored = *source.quantized;
  stored.input_order.clear();
  stored.output_order.clear();
  return WeightSource::from_quantized(source.name, source.shape, std::move(stored));
}

WeightSource dequantized(WeightSource source) {
  source.quantized = nullptr;
  return source;
}

}  // namespace sapwood
