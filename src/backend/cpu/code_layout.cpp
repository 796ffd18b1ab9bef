#include "backend/cpu/code_layout.h"

#include <algorithm>

namespace sapwood::cpu {
namespace {

bool has_groups_of(const WeightFormat& format, int size, int inputs) {
  return std::ranges::all_of(std::array{format.scales, format.super_scales}, [&](const Grid& grid) {
    return grid.blocks(inputs) <= 1 || grid.columns % size == 0;
  });
}

bool has_runs_of(const WeightFormat& format, int size) {
  return std::ranges::all_of(std::span(kFields).subspan(1), [&](Field field) {
    const Grid grid = format.grid(field);
    return !grid || grid.rows == Grid::kAll || grid.rows % size == 0;
  });
}

void choose_coding(CodeLayout& layout) {
  const Element code = layout.format.code;
  layout.zero = layout.format.zeros ? 0 : layout.format.zero;
  layout.bits = element_bits(code);
  if (code == Element::kE4M3) {
    layout.coding = Coding::kE4M3;
    layout.step = 0x1p120F;  // moves the exponent's bias from 7 to 127
  } else if (code == Element::kNF4) {
    layout.coding = Coding::kFloatTable;
    layout.float_table = code_table(code);
  } else if (has_code_table(code)) {
    const bool halves = code == Element::kE2M1;
    layout.coding = halves ? Coding::kSmallTable : Coding::kByteTable;
    layout.step = halves ? 0.5F : 1;
    layout.zero = halves ? 12 : 128;
    std::ranges::transform(code_table(code), layout.byte_table.begin(), [&](float value) {
      return static_cast<int>(value / layout.step) + layout.zero;
    });
  } else if (is_unsigned(code) && layout.bits <= 6) {
    layout.coding = static_cast<Coding>(layout.bits - 2);
  } else {
    layout.bits = 8;
    layout.zero += 128;
  }
}

// Returns the bytes that the fields take.
int place_fields(CodeLayout& layout) {
  const WeightFormat& format = layout.format;
  layout.block_groups = has_groups_of(format, kBlock, layout.inputs) ? 1 : 2;
  const int groups = ceil_div(layout.inputs, kBlock) * layout.block_groups;
  const auto groups_of = [&](const Grid& grid) {
    return grid.blocks(layout.inputs) <= 1 ? groups : grid.columns * layout.block_groups / kBlock;
  };
  layout.scale_groups = groups_of(format.scales);
  layout.super_groups = groups_of(format.super_scales);
  int bytes = 0;
  for (const Field field : std::span(kFields).subspan(1)) {
    layout.field_starts[static_cast<int>(field)] = bytes;
    layout.elements[static_cast<int>(field)] = format.grid(field).element;
    const int elements = ceil_div(groups, layout.groups_of(field));
    const int bits = element_bits(format.grid(field).element);
    const int nibbles = bits <= 4 ? ceil_div(bits, 4) : 2 * ceil_div(bits, 8);
    bytes += ceil_div(elements * nibbles, 2) * kPanelColumns;
  }
  return round_up(bytes, kLineBytes);
}

int place_runs(CodeLayout& layout) {
  layout.runs = has_runs_of(layout.format, kPanelColumns) ? 1 : 2;
  return layout.run_at(kPanelColumns) * static_cast<int>(sizeof(float));
}

}  // namespace

bool CodeLayout::can_hold(const MatrixSpec& spec) {
  const auto& weight = spec.parts.front().quantized;
  return weight && (has_groups_of(weight->format, kHalfBlock, spec.inputs()) ||
                    (spec.parts.size() == 1 && has_runs_of(weight->format, kPanelColumns / 2)));
}

CodeLayout::CodeLayout(const QuantizedWeight& weight, int inputs)
    : format(weight.format), input_order(weight.input_order), inputs(inputs) {
  choose_coding(*this);
  const int bytes =
      has_groups_of(format, kHalfBlock, inputs) ? place_fields(*this) : place_runs(*this);
  field_starts[static_cast<int>(Field::kCodes)] = bytes;
  panel_words = bytes / sizeof(Word) + int64_t{ceil_div(inputs, kBlock)} * block_words();
}

}  // namespace sapwood::cpu
