// W4AFP8: dense layers in FP8 with blocks of 128 x 128, and routed experts in signed INT4:
//
//   weight            int8 [N, K/2]  the even column in the low half
//   weight_scale_inv  [N, K/128]
//   input_scale       static, under the module's own name or under w1, w2 or w3
#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

std::string_view short_module_name(std::string_view name) {
  return name.ends_with("gate_proj.weight") ? "w1" : name.ends_with("up_proj.weight") ? "w3" : "w2";
}

class W4afp8 final : public Scheme {
 public:
  explicit W4afp8(const Config& settings) : skipped_(skipped_modules(settings)) {}

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    if (!is_projection(name, shape) || skipped_.contains(name)) {
      return std::nullopt;
    }
    return is_routed_expert(name) ? experts_ : dense_;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (stored.has("weight", {"F8_E4M3"})) {
      return read_byte_codes(stored, dense_.inputs, dense_.scales).finish();
    }
    if (!stored.has("weight", {"I8", "U8"})) {
      return std::nullopt;
    }
    const int64_t row_bytes = ceil_div(stored.columns(), 2);
    const StoredPart codes = stored.part("weight", {"I8", "U8"}, stored.with_columns(row_bytes));
    WeightParts parts{.weight = {.format = experts_}};
    parts.set_codes(Element::kU4, stored_rows(codes, row_bytes, /*flip=*/0x88));
    read_scales(stored, stored.scales("weight_scale_inv"), Field::kScales, parts, experts_.scales);
    read_inputs(
        stored.has("input_scale") ? stored : stored.sibling(short_module_name(stored.name())),
        experts_.inputs, parts.weight);
    return std::move(parts).finish();
  }

 private:
  WeightFormat dense_ = named_format("fp8_block");
  WeightFormat experts_ = named_format("w4afp8");
  ModuleList skipped_;
};

}  // namespace

std::shared_ptr<const Scheme> schemes::w4afp8(const Config& settings) {
  return std::make_shared<W4afp8>(settings);
}

}  // namespace sapwood
