#include "format/weight_format.h"

#include "base/strings.h"

namespace sapwood {
namespace {

std::string describe_block(const Grid& grid) {
  if (grid.columns == Grid::kAll) {
    return grid.rows == Grid::kAll ? "tensor" : "row";
  }
  return grid.rows > 1 ? format("{}x{}", grid.rows, grid.columns) : std::to_string(grid.columns);
}

}  // namespace

std::string WeightFormat::description() const {
  std::string text = format("{}, {} scales per {}", element_name(code),
                            element_name(scales.element), describe_block(scales));
  if (super_scales) {
    text +=
        format(" and {} per {}", element_name(super_scales.element), describe_block(super_scales));
  }
  return text + (zeros ? ", zeros" : "") + (offsets ? ", offsets" : "");
}

}  // namespace sapwood
