// NVIDIA's Model Optimizer. FP8 has byte codes. NVFP4 has
//
//   weight          uint8 [N, K/2]  E2M1
//   weight_scale    E4M3 [N, K/g]
//   weight_scale_2  one factor for the tensor
//
// The settings are flat in config.json, or under "quantization" in hf_quant_config.json.
#include <algorithm>
#include <cctype>
#include <map>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

constexpr std::pair<std::string_view, std::string_view> kAlgorithms[] = {
    {"FP8", "fp8_static"},      {"FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"},
    {"FP8_PB_WO", "fp8_block"}, {"NVFP4", "nvfp4"},
    {"W4A16_NVFP4", "nvfp4"},
};

// Each size, with the places that state it.
using GroupSizes = std::map<int, std::vector<std::string>>;

void gather_group_sizes(const Config& place, const std::string& path, GroupSizes& sizes) {
  if (place.has("group_size")) {
    sizes[place.size("group_size")].push_back(path + "group_size");
  }
  for (const auto& [key, value] : place.json().as_object()) {
    const bool may_hold = key == "quantization" || key == "config_groups" ||
                          path.find("config_groups.") != std::string::npos;
    if (value.is_object() && may_hold) {
      gather_group_sizes(place.section(key), format("{}{}.", path, key), sizes);
    }
  }
}

int read_group_size(const Config& settings) {
  GroupSizes sizes;
  gather_group_sizes(settings, "", sizes);
  if (sizes.empty()) {
    throw StartupError(
        "quantization_config: NVFP4 needs a group_size, but there is none at the top level, under "
        "quantization or in config_groups");
  }
  if (sizes.size() > 1) {
    std::vector<std::string> found;
    for (const auto& [size, places] : sizes) {
      found.push_back(format("{} ({})", size, join(places, ", ")));
    }
    throw StartupError("quantization_config: NVFP4 needs one group_size, but there are {}",
                       join(found, " and "));
  }
  return sizes.begin()->first;
}

class Modelopt final : public Scheme {
 public:
  Modelopt(const Config& settings, const WeightFormat& format)
      : format_(format),
        skipped_(skipped_modules(settings)),
        nested_skipped_(skipped_modules(settings.section("quantization"))) {
    if (format_.code == Element::kE2M1) {
      format_.scales.columns = format_.inputs.columns = read_group_size(settings);
    }
  }

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const bool applies =
        is_projection(name, shape) && !skipped_.contains(name) && !nested_skipped_.contains(name);
    return applies ? std::optional(format_) : std::nullopt;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (stored.has("pre_quant_scale")) {
      stored.scales("pre_quant_scale").refuse("scales the inputs, which is not supported");
    }
    if (holds_byte_codes(stored)) {
      const WeightFormat& format =
          format_.code == Element::kE4M3 ? format_ : named_format("fp8_static");
      return read_byte_codes(stored, format.inputs, format.scales).finish();
    }
    if (format_.code != Element::kE2M1 || !stored.has("weight", {"U8"})) {
      return std::nullopt;
    }
    if (stored.has("weight_scale", {"U8"})) {  // would pass for powers of two
      stored.scales("weight_scale").refuse("is stored as U8, but NVFP4 has F8_E4M3");
    }
    WeightParts parts = read_e2m1(stored, "weight", format_.scales.columns);
    read_scales(stored, stored.scales("weight_scale_2"), Field::kSuperScales, parts);
    parts.weight.format.inputs = stored.has("input_scale") ? format_.inputs : InputFormat{};
    return std::move(parts).finish();
  }

 private:
  WeightFormat format_;
  ModuleList skipped_;
  ModuleList nested_skipped_;
};

}  // namespace

std::shared_ptr<const Scheme> schemes::modelopt(const Config& settings) {
  const Config nested = settings.section("quantization");
  std::string algorithm = settings.text("quant_algo", nested.text("quant_algo", ""));
  std::ranges::transform(algorithm, algorithm.begin(),
                         [](unsigned char c) { return std::toupper(c); });
  if (algorithm.empty() && (settings.has("kv_cache_scheme") || nested.has("kv_cache_quant_algo"))) {
    return nullptr;  // only the cache is quantized
  }
  if (algorithm == "MIXED_PRECISION" &&
      settings.json().dump().find("W4A8_AWQ") != std::string::npos) {
    return w4afp8(settings);
  }
  std::vector<std::string> known;
  for (const auto& [name, format_name] : kAlgorithms) {
    if (name == algorithm) {
      return std::make_shared<Modelopt>(settings, named_format(format_name));
    }
    known.emplace_back(name);
  }
  throw StartupError(
      "quantization_config: modelopt's quant_algo \"{}\" is not supported; these are: {}",
      algorithm, join(known, ", "));
}

}  // namespace sapwood
