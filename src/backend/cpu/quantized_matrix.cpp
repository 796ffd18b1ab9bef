// Panels of quantized weights, as code_layout.h describes them.
#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/cpu/code_layout.h"
#include "backend/cpu/packed_matrix.h"
#include "base/strings.h"

namespace sapwood::cpu {
namespace {

constexpr Word kEachByte = 0x01010101;

// Moves `bits` bits of each code of a block between its quads and a plane of a column.
void write_plane(const Word* quads, int first_bit, int bits, Word* plane) {
  const Word mask = kEachByte * ((1U << bits) - 1);
  for (int word = 0; word < bits; ++word) {
    Word packed = 0;
    for (int quad = word; quad < kQuads; quad += bits) {
      packed |= (quads[quad] >> first_bit & mask) << (quad - word);
    }
    plane[word * kPanelColumns] = packed;
  }
}

void read_plane(const Word* plane, int first_bit, int bits, Word* quads) {
  const Word mask = kEachByte * ((1U << bits) - 1);
  for (int word = 0; word < bits; ++word) {
    for (int quad = word; quad < kQuads; quad += bits) {
      quads[quad] |= (plane[word * kPanelColumns] >> (quad - word) & mask) << first_bit;
    }
  }
}

class QuantizedMatrix final : public PackedMatrix {
 public:
  QuantizedMatrix(const MatrixSpec& spec, CodeLayout layout, const QuantizedKernels& kernels)
      : PackedMatrix(spec, kernels.tiling, layout.panel_words),
        layout_(std::move(layout)),
        kernels_(kernels) {}

  std::string kernels() const override {
    return sapwood::format("{}, {} on {}", kernels_.name, kernels_.method,
                           element_name(layout_.format.code));
  }

  void pack_input(const Norm& norm, const float* input, const PackedRows& packed,
                  int row) const override {
    kernels_.pack_input(layout_, norm, input, packed, row);
  }

  void multiply(const ProductTask& task, std::byte* scratch) const override {
    kernels_.multiply(layout_, task, scratch);
  }

  void read_row(int row, std::span<float> out) const override {
    SAPWOOD_CHECK(gate() == Gate::kNone && row >= 0 && row < outputs() && out.size() == inputs());
    SAPWOOD_CHECK(!layout_.is_transposed());
    const Word* words = panel(row / kPanelColumns);
    const int column = row % kPanelColumns;
    const int group_size = kBlock / layout_.block_groups;
    for (int first = 0; first < inputs(); first += group_size) {
      const auto element = [&](Field field, float absent) {
        return read_element(words, field, first / group_size, column, absent);
      };
      const float zero = element(Field::kZeros, static_cast<float>(layout_.format.zero));
      const float scale = element(Field::kScales, 1);
      const float super_scale = element(Field::kSuperScales, 1);
      const float offset = element(Field::kOffsets, 0) * element(Field::kSuperOffsets, 1);
      const std::array<float, kBlock> codes = read_codes(words, first / kBlock, column);
      for (int index = first; index < std::min(first + group_size, inputs()); ++index) {
        out[layout_.input_order.empty() ? index : layout_.input_order[index]] =
            (codes[index % kBlock] - zero) * scale * super_scale + offset;
      }
    }
  }

 private:
  int low_bits() const { return static_cast<int>(std::bit_floor<unsigned>(layout_.bits)); }
  // Signed codes are stored unsigned.
  Word flipped_bits() const { return layout_.coding == Coding::kBits8 ? kEachByte * 0x80 : 0; }

  int64_t codes_at(int block, int column) const {
    return layout_.start_of(Field::kCodes) / sizeof(Word) + int64_t{block} * layout_.block_words() +
           column;
  }

  void fill_columns(const WeightSource& part, int first_row, int count, Word* panel, int column,
                    Staging& staging) const override {
    SAPWOOD_CHECK(part.quantized && part.quantized->format == layout_.format);
    staging.quantized.read(*part.quantized, first_row, count, inputs());
    staging.values.assign(static_cast<size_t>(blocks()) * kBlock, {});
    auto* codes = reinterpret_cast<uint8_t*>(staging.values.data());
    for (int row = 0; row < count; ++row) {
      const FieldPointers fields = staging.quantized.row(row);
      unpack_codes(layout_.format, fields[Field::kCodes], std::span(codes, inputs()));
      write_codes(codes, panel, column + row);
      if (!layout_.is_transposed()) {
        for (const Field field : std::span(kFields).subspan(1)) {
          write_field(fields[field], field, panel, column + row);
        }
      } else if ((column + row) * layout_.runs % kPanelColumns == 0) {
        write_run(fields, reinterpret_cast<float*>(panel) + layout_.run_at(column + row));
      }
    }
  }

  void write_codes(const uint8_t* codes, Word* panel, int column) const {
    const int low = low_bits();
    for (int block = 0; block < blocks(); ++block) {
      Word quads[kQuads];
      std::memcpy(quads, codes + block * kBlock, kBlock);
      for (Word& quad : quads) {
        quad ^= flipped_bits();
      }
      Word* planes = panel + codes_at(block, column);
      write_plane(quads, 0, low, planes);
      write_plane(quads, low, layout_.bits - low, planes + low * kPanelColumns);
    }
  }

  std::array<float, kBlock> read_codes(const Word* panel, int block, int column) const {
    const int low = low_bits();
    const Word* planes = panel + codes_at(block, column);
    Word quads[kQuads] = {};
    read_plane(planes, 0, low, quads);
    read_plane(planes + low * kPanelColumns, low, layout_.bits - low, quads);
    for (Word& quad : quads) {
      quad ^= flipped_bits();
    }
    std::array<float, kBlock> values{};
    decode_elements(layout_.format.code, reinterpret_cast<const uint8_t*>(quads), values);
    return values;
  }

  void write_field(const uint8_t* elements, Field field, Word* panel, int column) const {
    const Grid grid = layout_.format.grid(field);
    const int bits = element_bits(grid.element);
    const int size = ceil_div(bits, 8);
    const int64_t count = grid.blocks(inputs());
    uint8_t* target = reinterpret_cast<uint8_t*>(panel) + layout_.start_of(field) + column * size;
    for (int64_t index = 0; index < count; ++index) {
      if (bits <= 4) {
        target[index / 2 * kPanelColumns] |= elements[index] << (index % 2 * 4);
      } else {
        std::copy_n(elements + index * size, size, target + index * kPanelColumns * size);
      }
    }
  }

  void write_run(const FieldPointers& fields, float* scales) const {
    float* offsets = scales + round_up(inputs(), kBlock);
    for (int input = 0; input < inputs(); ++input) {
      const auto element = [&](Field field, float value) {
        if (const Grid grid = layout_.format.grid(field)) {
          const int64_t index = input / grid.block_columns(inputs());
          const int size = ceil_div(element_bits(grid.element), 8);
          decode_elements(grid.element, fields[field] + index * size, {&value, 1});
        }
        return value;
      };
      scales[input] = layout_.step * element(Field::kScales, 1) * element(Field::kSuperScales, 1);
      if (layout_.has_offsets()) {
        offsets[input] = element(Field::kOffsets, 0) * element(Field::kSuperOffsets, 1) -
                         element(Field::kZeros, 0) * scales[input];
      }
    }
  }

  float read_element(const Word* panel, Field field, int group, int column, float absent) const {
    const Element element = layout_.element_of(field);
    if (element == Element::kNone) {
      return absent;
    }
    const int index = group / layout_.groups_of(field);
    const int size = ceil_div(element_bits(element), 8);
    const auto* first = reinterpret_cast<const uint8_t*>(panel) + layout_.start_of(field);
    if (element_bits(element) <= 4) {
      return static_cast<float>(first[index / 2 * kPanelColumns + column] >> (index % 2 * 4) & 15);
    }
    float value = 0;
    decode_elements(element, first + (index * kPanelColumns + column) * size, {&value, 1});
    return value;
  }

  CodeLayout layout_;
  const QuantizedKernels& kernels_;
};

}  // namespace

std::shared_ptr<PackedMatrix> make_matrix(const MatrixSpec& spec, DType dtype,
                                          const Kernels& kernels,
                                          const QuantizedKernels& integers) {
  if (!CodeLayout::can_hold(spec)) {
    return make_dense_matrix(spec, dtype, kernels);
  }
  CodeLayout layout(*spec.parts.front().quantized, spec.inputs());
  const bool rounds_inputs = dtype != DType::kF32 && layout.has_integers() &&
                             !layout.is_transposed() &&
                             layout.format.inputs.element != Element::kBF16;
  return std::make_shared<QuantizedMatrix>(spec, std::move(layout),
                                           rounds_inputs ? integers : kernels.widening);
}

}  // namespace sapwood::cpu
