#include "backend/cpu/code_layout.h"

#include <algorithm>

namespace sapwood::cpu {
namespace {

bool has_blocks_of(const Grid& grid, int columns, int inputs) {
  return grid.blocks(inputs) <= 1 || grid.columns % columns == 0;
}

void choose_coding(CodeLayout& layout) {
  const Element code = layout.format.code;
  layout.zero = layout.format.zeros ? 0 : layout.format.zero;
  layout.bits = element_bits(code);
  if (code == Element::kE4M3) {
    layout.coding = Coding::kE4M3;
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

}  // namespace

bool CodeLayout::can_hold(const WeightFormat& format, int inputs) {
  return has_blocks_of(format.scales, kHalfBlock, inputs) &&
         has_blocks_of(format.super_scales, kHalfBlock, inputs);
}

CodeLayout::CodeLayout(const QuantizedWeight& weight, int inputs)
    : format(weight.format), input_order(weight.input_order), inputs(inputs) {
  choose_coding(*this);
  const bool whole = has_blocks_of(format.scales, kBlock, inputs) &&
                     has_blocks_of(format.super_scales, kBlock, inputs);
  block_groups = whole ? 1 : 2;
  const int blocks = ceil_div(inputs, kBlock);
  const int groups = blocks * block_groups;
  const auto groups_of = [&](const Grid& grid) {
    return grid.blocks(inputs) <= 1 ? groups : grid.columns * block_groups / kBlock;
  };
  scale_groups = groups_of(format.scales);
  super_groups = groups_of(format.super_scales);

  int bytes = 0;
  for (const Field field : std::span(kFields).subspan(1)) {
    field_starts[static_cast<int>(field)] = bytes;
    const int elements =
        ceil_div(groups, field < Field::kSuperScales ? scale_groups : super_groups);
    const int stored_bits = element_bits(format.grid(field).element);
    const int nibbles = stored_bits <= 4 ? ceil_div(stored_bits, 4) : 2 * ceil_div(stored_bits, 8);
    bytes += ceil_div(elements * nibbles, 2) * kPanelColumns;
  }
  bytes = round_up(bytes, kLineBytes);
  field_starts[static_cast<int>(Field::kCodes)] = bytes;
  panel_words = bytes / sizeof(Word) + int64_t{blocks} * block_words();
}

}  // namespace sapwood::cpu
