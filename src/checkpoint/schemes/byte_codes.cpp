// The schemes with one byte a code: "weight" [N, K] in E4M3 or INT8, times a scale for the tensor,
// for each row or for each block. They differ only in what their configs say.
#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

struct ByteCodes final : Scheme {
  ByteCodes(const Config& settings, std::string_view format_name)
      : format(named_format(format_name)), skipped(skipped_modules(settings)) {}

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const bool applies = is_projection(name, shape) && !skipped.contains(name) &&
                         (!only_experts || is_routed_expert(name));
    return applies ? std::optional(format) : std::nullopt;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!holds_byte_codes(stored)) {
      return std::nullopt;
    }
    WeightParts parts = read_byte_codes(stored, format.inputs, format.scales);
    parts.weight.input_ceiling = input_ceiling;
    return std::move(parts).finish();
  }

  WeightFormat format;
  ModuleList skipped;
  bool only_experts = false;
  float input_ceiling = 0;
};

void read_block_size(const Config& settings, WeightFormat& format) {
  constexpr double kLargestBlock = 1 << 20;
  const std::vector<double> sizes = settings.numbers("weight_block_size");
  const auto is_size = [](double size) { return size >= 1 && size <= kLargestBlock; };
  if (sizes.size() != 2 || !is_size(sizes[0]) || !is_size(sizes[1])) {
    throw StartupError("quantization_config: weight_block_size must be two positive sizes, not {}",
                       settings.json()["weight_block_size"].dump());
  }
  format.scales.rows = static_cast<int>(sizes[0]);
  format.scales.columns = format.inputs.columns = static_cast<int>(sizes[1]);
}

bool has_static_inputs(const Config& settings) {
  const std::string scheme = settings.text("activation_scheme", "dynamic");
  if (scheme != "dynamic" && scheme != "static") {
    throw StartupError(
        "quantization_config: activation_scheme \"{}\" is neither dynamic nor static", scheme);
  }
  return scheme == "static";
}

}  // namespace

std::shared_ptr<const Scheme> schemes::fp8(const Config& settings) {
  if (const std::string type = settings.text("fmt", "e4m3"); type != "e4m3") {
    throw StartupError("quantization_config: fmt \"{}\" is not supported; e4m3 is", type);
  }
  auto scheme =
      std::make_shared<ByteCodes>(settings, has_static_inputs(settings) ? "fp8_static" : "fp8");
  if (settings.has("weight_block_size")) {
    read_block_size(settings, scheme->format);
    scheme->format.inputs.is_static = false;
  }
  return scheme;
}

std::shared_ptr<const Scheme> schemes::w8a8_fp8(const Config& settings) {
  return settings.has("weight_block_size") ? fp8(settings)
                                           : std::make_shared<ByteCodes>(settings, "fp8_channel");
}

std::shared_ptr<const Scheme> schemes::fbgemm_fp8(const Config& settings) {
  auto scheme = std::make_shared<ByteCodes>(settings, "fp8_channel");
  scheme->input_ceiling = static_cast<float>(settings.number("activation_scale_ub", 0));
  return scheme;
}

std::shared_ptr<const Scheme> schemes::w8a8_int8(const Config& settings) {
  return std::make_shared<ByteCodes>(settings, "int8");
}

std::shared_ptr<const Scheme> schemes::blockwise_int8(const Config& settings) {
  if (has_static_inputs(settings)) {
    throw StartupError("quantization_config: blockwise_int8 needs activation_scheme dynamic");
  }
  auto scheme = std::make_shared<ByteCodes>(settings, "int8_block");
  read_block_size(settings, scheme->format);
  return scheme;
}

std::shared_ptr<const Scheme> schemes::experts_int8(const Config& settings) {
  auto scheme = std::make_shared<ByteCodes>(settings, "int8_weights");
  scheme->only_experts = true;
  return scheme;
}

}  // namespace sapwood
