// AMD's Quark. FP8 and INT8 have byte codes; MXFP4 has "weight" uint8 [N, K/2] and "weight_scale"
// uint8 [N, K/32]. A module's settings are the first of: `exclude`, a glob of `layer_quant_config`,
// the "Linear" of `layer_type_quant_config`, and `global_quant_config`.
#include <algorithm>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

bool is_mxfp4(const Config& tensor) {
  return tensor.text("dtype", "") == "fp4" && tensor.text("qscheme", "") == "per_group" &&
         tensor.integer("group_size", 0) == 32 && tensor.text("scale_format", "") == "e8m0";
}

std::optional<WeightFormat> read_format(const Config& layer) {
  if (!layer.has("weight")) {
    return std::nullopt;
  }
  const Config weight = layer.section("weight");
  const Config inputs = layer.section("input_tensors");
  const std::string type = weight.text("dtype");
  const std::string granularity = weight.text("qscheme", "");
  WeightFormat format;
  if (is_mxfp4(weight)) {
    format = named_format("mxfp4");
    format.inputs.element = is_mxfp4(inputs) ? Element::kE2M1 : Element::kE4M3;
  } else if ((type == "fp8_e4m3" || (type == "int8" && weight.flag("symmetric", true))) &&
             (granularity == "per_tensor" || granularity == "per_channel")) {
    if (const int axis = weight.integer("ch_axis", 0); granularity == "per_channel" && axis != 0) {
      throw StartupError(
          "quantization_config: quark weights with ch_axis {} are not supported; 0 is", axis);
    }
    format = named_format(type == "int8" ? "int8" : "fp8_channel");
    format.scales.rows = granularity == "per_tensor" ? Grid::kAll : 1;
    format.inputs.is_static =
        !inputs.flag("is_dynamic", true) && (type != "int8" || inputs.flag("symmetric", true));
  } else {
    throw StartupError(
        "quantization_config: quark weights in {} {} are not supported; fp8_e4m3 and symmetric "
        "int8 per_tensor or per_channel are, and fp4 per_group of 32 with e8m0 scales",
        type, granularity);
  }
  if (!layer.has("input_tensors")) {
    format.inputs = {};
  }
  return format;
}

class Quark final : public Scheme {
 public:
  explicit Quark(const Config& settings) : skipped_(skipped_modules(settings)) {
    const Config by_name = settings.section("layer_quant_config");
    for (const auto& [glob, layer] : by_name.json().as_object()) {
      rules_.emplace_back(ModuleList(), read_format(by_name.section(glob))).first.add(glob);
    }
    const Config by_type = settings.section("layer_type_quant_config");
    usual_ = read_format(by_type.has("Linear") ? by_type.section("Linear")
                                               : settings.section("global_quant_config"));
  }

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    return is_projection(name, shape) && !skipped_.contains(name) ? format_of(name) : std::nullopt;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (stored.has("input_rotation")) {
      throw StartupError("{} has an input_rotation; quark's online rotations are not supported",
                         stored.name());
    }
    if (!stored.has("weight", {"F8_E4M3", "I8", "U8"})) {
      return std::nullopt;
    }
    const std::optional<WeightFormat> format = format_of(stored.name());
    if (!format) {
      return std::nullopt;
    }
    if (format->code != Element::kE2M1) {
      return read_byte_codes(stored, format->inputs).finish();
    }
    WeightParts parts = read_e2m1(stored, "weight", format->scales.columns);
    parts.weight.format.inputs = format->inputs;
    return std::move(parts).finish();
  }

 private:
  std::optional<WeightFormat> format_of(const std::string& name) const {
    const auto rule =
        std::ranges::find_if(rules_, [&](const auto& entry) { return entry.first.contains(name); });
    return rule != rules_.end() ? rule->second : usual_;
  }

  ModuleList skipped_;
  std::vector<std::pair<ModuleList, std::optional<WeightFormat>>> rules_;
  std::optional<WeightFormat> usual_;
};

}  // namespace

std::shared_ptr<const Scheme> schemes::quark(const Config& settings) {
  return std::make_shared<Quark>(settings);
}

}  // namespace sapwood
