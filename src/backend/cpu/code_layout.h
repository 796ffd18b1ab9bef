// How quantized weights lie in a panel.
//
//   panel  the format's other fields, then [block][bit][32 columns] words of codes
//   field  [element of a row][32 columns], as the checkpoint has them; nibbles two rows to a byte
//
// A quad is four consecutive codes of a column, one in each byte of a word, as a dot-product
// instruction takes them. A block has eight. Their bits lie in planes of 8, 4, 2 or 1 words: in a
// plane of n, quad q is in word q % n, from bit q / n * n of each byte on. Codes of 3, 5 and 6 bits
// take two planes, the wider one first and with the low bits.
//
// A transposed weight has a scale for each input, which runs of 16 or more columns share. In place
// of its fields stand [run][scale, offset][input] in float32.
#pragma once

#include <array>
#include <vector>

#include "backend/cpu/kernels.h"
#include "format/quantized.h"

namespace sapwood::cpu {

constexpr int kQuads = kBlock / 4;  // in a block

// All but the last two stand for unsigned bytes, and so can meet inputs in integer dot products.
enum class Coding : uint8_t {
  kBits2,
  kBits3,
  kBits4,
  kBits5,
  kBits6,
  kBits8,
  kSmallTable,  // four bits choose from `byte_table`, which stays below 128
  kByteTable,
  kFloatTable,
  kE4M3,
};

struct CodeLayout {
  // Whether the blocks of the parts' format are made of whole groups, or of whole runs.
  static bool can_hold(const MatrixSpec& spec);

  CodeLayout(const QuantizedWeight& weight, int inputs);

  bool has_integers() const { return coding < Coding::kFloatTable; }
  bool has_offsets() const { return format.zeros || format.offsets; }
  int block_words() const { return bits * kPanelColumns; }
  bool is_transposed() const { return runs > 0; }
  // Where the scales of a column's run begin, in floats.
  int run_at(int column) const {
    return column * runs / kPanelColumns * round_up(inputs, kBlock) * (has_offsets() ? 2 : 1);
  }
  int groups_of(Field field) const {
    return field < Field::kSuperScales ? scale_groups : super_groups;
  }
  Element element_of(Field field) const { return elements[static_cast<int>(field)]; }
  int start_of(Field field) const { return field_starts[static_cast<int>(field)]; }

  WeightFormat format;
  std::vector<int32_t> input_order;
  int inputs;

  // A code stands for (byte - zero) * step, or an E4M3 code for its bits as a float32 * step.
  Coding coding = Coding::kBits8;
  int bits = 8;
  int zero = 0;
  float step = 1;
  std::array<uint8_t, 16> byte_table{};
  std::array<float, 16> float_table{};

  // Kernels take a scale and an offset for each group: a block, or half of one.
  int block_groups = 1;
  int scale_groups = 1;  // that share an element of the scales, zeros and offsets
  int super_groups = 1;
  int runs = 0;  // in a panel of a transposed weight

  std::array<Element, kFields.size()> elements{};
  std::array<int, kFields.size()> field_starts{};  // in bytes
  int64_t panel_words = 0;
};

}  // namespace sapwood::cpu
