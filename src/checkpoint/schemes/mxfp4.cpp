// MXFP4 as gpt-oss has it, where value = E2M1 code * 2^(scale - 127):
//
//   <name>_blocks  uint8 [experts, N, K/32, 16]
//   <name>_scales  uint8 [experts, N, K/32]
//
// Other models keep the same bytes in "weight" [N, K/2] and "weight_scale".
#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/uniform_scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

class Mxfp4 final : public UniformScheme {
 public:
  explicit Mxfp4(const Config& settings) : UniformScheme(settings, named_format("mxfp4")) {}

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    const int group = format_.scales.columns;
    if (stored.has("weight", {"U8"})) {
      WeightParts parts = read_e2m1(stored, "weight", group);
      parts.weight.format.inputs = format_.inputs;
      return std::move(parts).finish();
    }
    if (!stored.has("weight_blocks")) {
      return std::nullopt;
    }
    const int64_t groups = format_.scales.blocks(stored.columns());
    Shape shape = stored.with_columns(groups);
    const StoredPart scales = stored.part("weight_scales", {"U8", "F8_E8M0"}, shape);
    shape.push_back(group / 2);
    const StoredPart blocks = stored.part("weight_blocks", {"U8"}, shape);
    if (stored.columns() % group != 0) {
      blocks.refuse("is for rows that are not made of whole blocks");
    }
    WeightParts parts{.weight = {.format = format_}};
    parts.set_codes(Element::kE2M1, stored_rows(blocks, stored.columns() / 2));
    parts.set(Field::kScales, format_.scales, stored_rows(scales, groups));
    return std::move(parts).finish();
  }
};

}  // namespace

std::shared_ptr<const Scheme> schemes::mxfp4(const Config& settings) {
  return std::make_shared<Mxfp4>(settings);
}

}  // namespace sapwood
