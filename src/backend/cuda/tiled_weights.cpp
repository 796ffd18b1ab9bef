#include "backend/cuda/tiled_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <numeric>
#include <optional>

#include "backend/cuda/vector_width.h"
#include "base/log.h"
#include "base/strings.h"

namespace sapwood::cuda {
namespace {

// The columns and the rows over which every field but the codes stays the same. 0: all of them.
struct CommonBlock {
  int columns = Grid::kAll;
  int rows = Grid::kAll;

  CommonBlock(const WeightFormat& format, int64_t width) {
    for (const Field field : std::span(kFields).subspan(1)) {
      if (const Grid grid = format.grid(field)) {
        columns = std::gcd(columns, grid.columns < width ? grid.columns : Grid::kAll);
        rows = std::gcd(rows, grid.rows);
      }
    }
  }
};

// Whether every run of `rows` rows of a member has one block of its even rows and one of its odd.
bool blocks_cover(const CommonBlock& block, std::span<const WeightSource> member, bool gated,
                  int rows) {
  const auto is_whole = [rows](const WeightSource& part) { return part.rows() % rows == 0; };
  return gated ? block.rows % (rows / 2) == 0
               : block.rows % rows == 0 &&
                     std::ranges::all_of(member.first(member.size() - 1), is_whole);
}

TileFormat with_codes(Element code) {
  if (code == Element::kE4M3) {
    return {.codes = TileCodes::kE4M3};
  }
  if (!has_code_table(code)) {
    return {.codes = element_bits(code) <= 4 ? TileCodes::kInt4 : TileCodes::kInt8};
  }
  TileFormat tiles{.codes = TileCodes::kTable4};
  for (int index = 0; index < 16; ++index) {
    const uint32_t value = float_to_bf16(code_table(code)[index]);
    tiles.table[0][index / 4] |= (value & 0xff) << 8 * (index % 4);
    tiles.table[1][index / 4] |= (value >> 8) << 8 * (index % 4);
  }
  return tiles;
}

std::optional<TileFormat> choose_format(std::span<const WeightSource> member,
                                        const Stacking& stacking) {
  const WeightFormat& format = member.front().quantized->format;
  const CommonBlock block(format, member.front().columns());
  TileFormat tiles = with_codes(format.code);
  if (block.columns % kSliceColumns != 0) {
    tiles.scales = TileScales::kColumns;
    return stacking.allows_column_scales && block.rows % kBandRows == 0 ? std::optional(tiles)
                                                                        : std::nullopt;
  }
  const bool is_symmetric =
      !format.zeros && !format.offsets && format.zero == center_code(format.code);
  const int group = std::gcd(block.columns, kStepColumns);
  if (format.code == Element::kE2M1 && is_symmetric && format.super_scales.columns == Grid::kAll) {
    if (format.scales.element == Element::kE8M0 && group >= 32) {
      return TileFormat{TileCodes::kE2M1, TileScales::kE8M0, 1};
    }
    if (format.scales.element == Element::kE4M3) {
      return TileFormat{TileCodes::kE2M1, TileScales::kE4M3, 0};
    }
  }
  tiles.group_shift = std::countr_zero(static_cast<unsigned>(group / kSliceColumns));
  const auto covers = [&](int rows) {
    return group == kStepColumns && blocks_cover(block, member, stacking.gated, rows);
  };
  const bool has_only_row_scales =
      block.columns == Grid::kAll && is_symmetric && !tiles.has_nibbles();
  tiles.scales = has_only_row_scales ? TileScales::kNone
                 : covers(kBandRows) ? TileScales::kBlocks
                                     : TileScales::kGroups;
  if (format.inputs.element == format.code && is_symmetric && !tiles.has_nibbles() &&
      (has_only_row_scales || covers(8 * kBandRows))) {
    tiles.rounded_inputs = format.code;
  }
  return tiles;
}

// Codes, scales and row scales lie one after another.
Buffer allocate_tiles(Device& device, TiledMatrix& matrix, MatrixKind kind) {
  const TileFormat& format = matrix.format;
  const int64_t bands = int64_t{matrix.members} * matrix.bands();
  const int64_t tiles = bands * matrix.steps();
  const int64_t row_scale_bytes = format.has_row_scales() ? 4 * bands * kBandRows : 0;
  const int64_t bytes = tiles * format.tile_bytes() + row_scale_bytes;
  Buffer memory = device.allocate_matrix(bytes, kind);
  if (!device.only_plans()) {  // no load writes the padding, and checksums include it
    check(cudaMemsetAsync(memory.get(), 0, bytes, device.queue().stream), "clearing weights");
    check(cudaStreamSynchronize(device.queue().stream), "clearing weights");
  }
  matrix.codes = reinterpret_cast<uint8_t*>(memory.get());
  matrix.scales = matrix.codes + tiles * format.code_bytes();
  if (format.has_row_scales()) {
    matrix.row_scales = reinterpret_cast<float*>(matrix.codes + tiles * format.tile_bytes());
  }
  return memory;
}

const int32_t* load_order(Context& context, std::span<const int32_t> order) {
  return order.empty() ? nullptr
                       : static_cast<const int32_t*>(context.load_bytes(std::as_bytes(order)));
}

// Those of all members, one after another. Empty if none has one.
std::vector<int32_t> input_orders(std::span<const WeightSource> parts, size_t member_parts) {
  const auto is_ordered = [](const WeightSource& part) {
    return !part.quantized->input_order.empty();
  };
  if (std::ranges::none_of(parts, is_ordered)) {
    return {};
  }
  std::vector<int32_t> identity(parts.front().columns());
  std::iota(identity.begin(), identity.end(), 0);
  std::vector<int32_t> orders;
  for (size_t part = 0; part < parts.size(); part += member_parts) {
    const auto& own = is_ordered(parts[part]) ? parts[part].quantized->input_order : identity;
    orders.insert(orders.end(), own.begin(), own.end());
  }
  return orders;
}

}  // namespace

std::string TiledWeights::description() const {
  constexpr std::array kCodeNames{"int4", "4-bit table", "e2m1", "int8", "e4m3"};
  const TileFormat& format = tiles.format;
  const std::string per = format.scales == TileScales::kNone     ? "row"
                          : format.scales == TileScales::kBlocks ? "block"
                          : format.scales == TileScales::kColumns
                              ? "column"
                              : std::to_string(kSliceColumns << format.group_shift);
  return sapwood::format("{} tiles, scales per {}", kCodeNames[static_cast<int>(format.codes)],
                         per);
}

std::shared_ptr<TiledWeights> load_tiles(Context& context, std::span<const WeightSource> parts,
                                         const Stacking& stacking) {
  const WeightSource& first = parts.front();
  if (!first.quantized) {
    return nullptr;
  }
  const size_t member_parts = parts.size() / stacking.members;
  const std::optional<TileFormat> format = choose_format(parts.first(member_parts), stacking);
  if (!format) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      log_warning("the GPU holds {} and its like in bfloat16: no kernel reads {}", first.name,
                  first.quantized->format.description());
    });
    return nullptr;
  }
  require_vector_width(first.columns(), "the columns of " + first.name);
  auto weights = std::make_shared<TiledWeights>();
  TiledMatrix& tiles = weights->tiles;
  tiles = {.format = *format,
           .members = stacking.members,
           .inputs = static_cast<int>(first.columns()),
           .gated = stacking.gated};
  for (const WeightSource& part : parts.first(stacking.gated ? 1 : member_parts)) {
    tiles.outputs += static_cast<int>(part.rows());
  }
  weights->memory = allocate_tiles(context.device, tiles, stacking.kind);
  const std::vector<int32_t> orders = input_orders(parts, member_parts);
  tiles.input_order = load_order(context, orders);
  tiles.output_order = load_order(context, first.quantized->output_order);
  if (!orders.empty()) {
    tiles.format.rounded_inputs = Element::kNone;
  }
  weights->is_ordered = !orders.empty();
  for (int member = 0; member < stacking.members; ++member) {
    int row = member * tiles.bands() * kBandRows;
    for (const WeightSource& part : parts.subspan(member * member_parts, member_parts)) {
      context.loader.load(part, TilePlace{tiles, row}, weights->memory);
      row += stacking.gated ? 1 : static_cast<int>(part.rows());
    }
  }
  return weights;
}

}  // namespace sapwood::cuda
