#include "checkpoint/schemes/fields.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"

namespace sapwood {
namespace {

// The scales of one matrix, as [row blocks, column blocks].
std::pair<int64_t, int64_t> count_blocks(const StoredWeight& stored, const StoredPart& scales) {
  const int64_t matrices = stored.rows() / stored.matrix_rows();
  Shape sizes = scales.shape;
  if (stored.shape().size() > 2 && scales.elements() > 1) {
    if (sizes.front() != matrices) {
      scales.refuse(
          format("has shape {}, but there are {} experts", format_shape(sizes), matrices));
    }
    sizes.erase(sizes.begin());
  }
  const int64_t row_blocks = sizes.empty() ? 1 : sizes.front();
  const int64_t count = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  return {row_blocks, count / row_blocks};
}

template <size_t kBytes>
void transpose_elements(const uint8_t* stored, int64_t blocks, int64_t height, int64_t first,
                        int64_t rows, uint8_t* out) {
  constexpr int64_t kTileRows = 16;
  for (int64_t tile = 0; tile < rows; tile += kTileRows) {
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t row = tile; row < std::min(rows, tile + kTileRows); ++row) {
        std::memcpy(out + (row * blocks + block) * kBytes,
                    stored + (block * height + first + row) * kBytes, kBytes);
      }
    }
  }
}

}  // namespace

void WeightParts::set_codes(Element code, FieldReader read) {
  weight.format.code = code;
  readers[static_cast<int>(Field::kCodes)] = std::move(read);
}

void WeightParts::set(Field field, Grid grid, FieldReader read) {
  weight.format.grid_of_blocks(field) = grid;
  readers[static_cast<int>(field)] = std::move(read);
}

QuantizedWeight WeightParts::finish() && {
  // Views copy a weight's reader, so its state is shared.
  weight.read = [shared = std::make_shared<const decltype(readers)>(std::move(readers))](
                    int64_t first, int64_t rows, const FieldPointers& out) {
    for (const Field field : kFields) {
      if (const FieldReader& read = (*shared)[static_cast<int>(field)]) {
        read(first, rows, out[field]);
      }
    }
  };
  return std::move(weight);
}

FieldReader stored_rows(StoredPart part, int64_t row_bytes, uint8_t flip) {
  return [part = std::move(part), row_bytes, flip](int64_t first, int64_t rows, uint8_t* out) {
    part.read_bytes(first * row_bytes, rows * row_bytes, out);
    if (flip != 0) {
      std::for_each_n(out, rows * row_bytes, [bits = flip](uint8_t& byte) { byte ^= bits; });
    }
  };
}

FieldReader transposed_rows(StoredPart part) {
  const int64_t bytes = part.bytes / part.elements();
  const auto transpose = bytes == 4 ? transpose_elements<4>
                                    : (bytes == 2 ? transpose_elements<2> : transpose_elements<1>);
  return [part = std::move(part), transpose](int64_t first, int64_t rows, uint8_t* out) {
    transpose(part.whole().get(), part.shape[0], part.shape[1], first, rows, out);
  };
}

void unpack_bits(const uint8_t* stream, int bits, int64_t first, std::span<uint8_t> out) {
  for (int64_t index = 0; index < std::ssize(out); ++index) {
    const int64_t bit = (first + index) * bits;
    const int next = bit % 8 + bits > 8 ? stream[bit / 8 + 1] : 0;
    out[index] = (stream[bit / 8] | next << 8) >> (bit % 8) & ((1 << bits) - 1);
  }
}

Element integer_code(int bits) {
  if (bits < 2 || bits > 8) {
    throw StartupError("quantization_config: integers of {} bits are not supported; 2 to 8 are",
                       bits);
  }
  return bits == 8 ? Element::kI8 : static_cast<Element>(static_cast<int>(Element::kU2) + bits - 2);
}

FieldReader unpacked_rows(FieldReader streams, int64_t stream_bytes, int bits, int64_t width) {
  const WeightFormat format{.code = integer_code(bits)};
  const int64_t row_bytes = format.row_bytes(Field::kCodes, width);
  return [=, streams = std::move(streams)](int64_t first, int64_t rows, uint8_t* out) {
    if (bits % 4 == 0 && stream_bytes == row_bytes) {
      streams(first, rows, out);
    } else {
      std::vector<uint8_t> stored(rows * stream_bytes);
      std::vector<uint8_t> codes(width);
      streams(first, rows, stored.data());
      for (int64_t row = 0; row < rows; ++row) {
        unpack_bits(&stored[row * stream_bytes], bits, 0, codes);
        pack_codes(format, codes, out + row * row_bytes);
      }
    }
    if (bits == 8) {
      std::for_each_n(out, rows * row_bytes, [](uint8_t& code) { code ^= integer_flip(8); });
    }
  };
}

int group_columns(const StoredPart& scales, int64_t width, int64_t groups, int stated) {
  if (stated > 0 && ceil_div(width, stated) == groups) {
    return stated;
  }
  if (groups == 1) {
    return Grid::kAll;
  }
  if (width % groups != 0) {
    scales.refuse(format("has shape {}, and {} blocks do not divide {} values",
                         format_shape(scales.shape), groups, width));
  }
  return static_cast<int>(width / groups);
}

void read_scales(const StoredWeight& stored, const StoredPart& scales, Field field,
                 WeightParts& parts, Grid block, bool inverse) {
  const auto [row_blocks, blocks] = count_blocks(stored, scales);
  const int64_t height = stored.matrix_rows();
  Grid grid{scales.scale_element(), group_columns(scales, stored.columns(), blocks, block.columns),
            group_columns(scales, height, row_blocks, block.rows)};
  if (grid.rows != 1 && grid.rows != Grid::kAll && grid.rows != block.rows && blocks == 1) {
    // The projections of a fused module need not be equally high.
    scales.refuse(format("has {} scales for {} rows", row_blocks, height));
  }
  if (grid.rows == 1 && grid.columns != Grid::kAll && !inverse) {
    parts.set(field, grid, stored_rows(scales, scales.bytes / stored.rows()));
    return;
  }
  // Coarse scales take no room to speak of, so kernels meet them in one type.
  const int64_t run = grid.rows == Grid::kAll ? height : grid.rows;
  const bool is_single = scales.elements() == 1;
  grid.element = Element::kF32;
  if (stored.rows() > height && !is_single) {
    grid.rows = static_cast<int>(std::gcd(run, height));
  }
  parts.set(
      field, grid,
      [=, row_blocks = row_blocks, blocks = blocks](int64_t first, int64_t rows, uint8_t* out) {
        const TensorCache::Bytes bytes = scales.whole();
        const Element element = scales.scale_element();
        std::vector<float> values(blocks);
        for (int64_t row = first; row < first + rows; ++row, out += blocks * sizeof(float)) {
          const int64_t index = is_single ? 0 : row / height * row_blocks + row % height / run;
          decode_elements(element, &bytes[index * blocks * element_bits(element) / 8], values);
          std::ranges::for_each(values, [&](float& value) { value = inverse ? 1 / value : value; });
          std::memcpy(out, values.data(), blocks * sizeof(float));
        }
      });
}

void read_inputs(const StoredWeight& stored, InputFormat inputs, QuantizedWeight& weight) {
  inputs.is_static = inputs.is_static && stored.has("input_scale");
  weight.format.inputs = inputs;
  if (inputs.is_static) {
    const StoredPart scale = stored.scales("input_scale");
    weight.input_scale = std::ranges::max(scale.floats());
    if (!std::isnormal(weight.input_scale) || weight.input_scale < 0) {
      weight.format.inputs.is_static = false;  // an expert that calibration never reached
      weight.input_scale = 0;
    }
  }
}

bool holds_byte_codes(const StoredWeight& stored) {
  return stored.has("weight", {"F8_E4M3", "I8"});
}

WeightParts read_byte_codes(const StoredWeight& stored, InputFormat inputs, Grid block) {
  const StoredPart codes = stored.part("weight", {"F8_E4M3", "I8"}, stored.shape());
  WeightParts parts;
  parts.set_codes(codes.type == "I8" ? Element::kI8 : Element::kE4M3,
                  stored_rows(codes, stored.columns()));
  const char* key = stored.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  read_scales(stored, stored.scales(key), Field::kScales, parts, block);
  if (inputs.element != Element::kNone) {
    inputs.element = parts.weight.format.code;
    inputs.columns = parts.weight.format.scales.columns;
    inputs.is_static = inputs.is_static && inputs.columns == Grid::kAll;
  }
  read_inputs(stored, inputs, parts.weight);
  return parts;
}

WeightParts read_e2m1(const StoredWeight& stored, std::string_view codes_key, int group) {
  const int64_t row_bytes = ceil_div(stored.columns(), 2);
  WeightParts parts;
  parts.set_codes(
      Element::kE2M1,
      stored_rows(stored.part(codes_key, {"U8"}, stored.with_columns(row_bytes)), row_bytes));
  const StoredPart scales = stored.scales("weight_scale");
  scales.require_shape(stored.with_columns(ceil_div(stored.columns(), group)));
  read_scales(stored, scales, Field::kScales, parts, {.columns = group});
  return parts;
}

void sort_by_group(const StoredPart& indices, int64_t width, WeightParts& parts) {
  indices.require_shape({width});
  std::vector<int32_t> groups(width);
  indices.read(0, std::as_writable_bytes(std::span(groups)));
  if (std::ranges::count(groups, -1) == width) {
    return;  // never filled in
  }
  std::vector<int32_t> order(width);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t column) { return groups[column]; });
  const WeightFormat format = parts.weight.format;
  for (int64_t column = 0; column < width; ++column) {
    if (groups[order[column]] != column / format.scales.block_columns(width)) {
      indices.refuse("does not put the same number of inputs in each group");
    }
  }
  if (std::ranges::is_sorted(order)) {
    return;
  }
  parts.weight.input_order = order;
  FieldReader& codes = parts.readers[static_cast<int>(Field::kCodes)];
  codes = [=, unsorted = std::move(codes)](int64_t first, int64_t rows, uint8_t* out) {
    unsorted(first, rows, out);
    std::vector<uint8_t> before(width);
    std::vector<uint8_t> after(width);
    for (int64_t row = 0; row < rows; ++row, out += format.row_bytes(Field::kCodes, width)) {
      unpack_codes(format, out, before);
      std::ranges::transform(order, after.begin(), [&](int32_t column) { return before[column]; });
      pack_codes(format, after, out);
    }
  };
}

}  // namespace sapwood
