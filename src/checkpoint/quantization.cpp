#include "checkpoint/quantization.h"

#include <algorithm>

#include "base/text_file.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/schemes/checkpoints.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

// Methods of one kind store tensors alike, so --quantization may name one in place of another.
enum class Kind : uint8_t { kEightBit, kOwn };

struct Method {
  std::string_view name;
  std::shared_ptr<const Scheme> (*read)(const Config& settings);
  Kind kind = Kind::kOwn;
  bool quantizes = false;  // plain weights, while loading
};

constexpr Method kMethods[] = {
    {"fp8", schemes::fp8, Kind::kEightBit, true},
    {"w8a8_fp8", schemes::w8a8_fp8, Kind::kEightBit, true},
    {"fbgemm_fp8", schemes::fbgemm_fp8, Kind::kEightBit},
    {"w8a8_int8", schemes::w8a8_int8, Kind::kEightBit, true},
    {"blockwise_int8", schemes::blockwise_int8, Kind::kEightBit},
    {"experts_int8", schemes::experts_int8, Kind::kEightBit, true},
    {"w4afp8", schemes::w4afp8, Kind::kEightBit},
    {"modelopt", schemes::modelopt},
    {"modelopt_fp8", schemes::modelopt},
    {"modelopt_fp4", schemes::modelopt},
    {"petit_nvfp4", schemes::modelopt},
    {"awq", schemes::awq},
    {"awq_marlin", schemes::awq},
    {"gptq", schemes::gptq},
    {"gptq_marlin", schemes::gptq},
    {"qoq", schemes::qoq},
    {"mxfp4", schemes::mxfp4, Kind::kOwn, true},
    {"quark", schemes::quark},
    {"compressed-tensors", schemes::compressed_tensors},
    {"compressed_tensors", schemes::compressed_tensors},
    {"bitsandbytes", schemes::bitsandbytes},
    {"gguf", schemes::gguf},
};

// Names a kernel of SGLang's, not a way to store weights.
constexpr std::string_view kExpertsKernel = "moe_wna16";

constexpr std::pair<std::string_view, std::string_view> kRefused[] = {
    {"aqlm", "a GGUF file in Q2_K or Q3_K, or an awq or gptq checkpoint"},
    {"deepspeedfp", "--quantization fp8 on the unquantized checkpoint"},
    {"tpu_int8", "--quantization w8a8_int8 on the unquantized checkpoint"},
    {"marlin", "the gptq checkpoint that it was repacked from"},
    {"gptq_marlin_24", "a gptq checkpoint with no sparsity"},
    {"qqq", "a qoq or compressed-tensors checkpoint"},
};

const Method* find_method(std::string_view name) {
  const Method* found = std::ranges::find(kMethods, name, &Method::name);
  return found == std::end(kMethods) ? nullptr : found;
}

// `origin` says who named it.
const Method& require_method(std::string_view name, std::string_view origin) {
  if (const Method* method = find_method(name)) {
    return *method;
  }
  for (const auto& [refused, instead] : kRefused) {
    if (name == refused) {
      throw StartupError("{} {} is not supported; use {}", origin, name, instead);
    }
  }
  std::vector<std::string> names{std::string(kExpertsKernel)};
  for (const Method& method : kMethods) {
    names.emplace_back(method.name);
  }
  std::ranges::sort(names);
  throw StartupError("{} \"{}\" is not supported; these are: {}", origin, name, join(names, ", "));
}

// Producers that predate `quant_method` are known by their keys.
std::string declared_method(const Config& settings) {
  std::string name = settings.text("quant_method", "");
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  if (!name.empty() && name != kExpertsKernel) {
    return name;
  }
  constexpr std::pair<std::string_view, std::string_view> kTelltales[] = {
      {"quant_algo", "modelopt"}, {"quantization", "modelopt"},     {"w_bit", "awq"},
      {"zero_point", "awq"},      {"load_in_4bit", "bitsandbytes"}, {"bits", "gptq"}};
  for (const auto& [key, method] : kTelltales) {
    if (settings.has(key)) {
      return std::string(method);
    }
  }
  return name;
}

// A container describes its weights better than a flag does, so it keeps its own reader.
Method reconcile(Method declared, Method chosen) {
  if (declared.read == chosen.read ||
      (declared.kind == Kind::kEightBit && chosen.kind == Kind::kEightBit) ||
      (declared.read == schemes::modelopt && chosen.read == schemes::w4afp8)) {
    return chosen;
  }
  const bool is_container = declared.read == schemes::compressed_tensors ||
                            declared.read == schemes::quark || declared.read == schemes::modelopt;
  if (is_container && (chosen.quantizes || chosen.read == schemes::modelopt)) {
    return declared;
  }
  throw StartupError(
      "--quantization {} cannot read this checkpoint, which is in {}; leave the flag out",
      chosen.name, declared.name);
}

bool is_named_format(std::string_view name) {
  return std::ranges::count(named_formats(), name, &NamedFormat::name) > 0;
}

}  // namespace

Json gather_quantization_settings(const std::filesystem::path& folder, Json settings) {
  if (const auto path = folder / "hf_quant_config.json"; exists(path)) {
    const Config file(read_json_file(path), path.filename());
    if (settings.is_null()) {
      settings = file.json();
    } else if (settings.is_object() && settings["quantization"].is_null()) {
      settings.set("quantization", file.json()["quantization"]);
    }
  }
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (settings.is_null() && exists(folder / name)) {
      settings = read_json_file(folder / name);
    }
  }
  return settings;
}

Quantization::Quantization(const Json& settings, std::string_view choice, bool dummy_weights) {
  const Config config(settings, "quantization_config");
  const bool is_declared = !config.json().as_object().empty();
  if (dummy_weights && is_named_format(choice) && !(is_declared && find_method(choice))) {
    // With a static scale or one for the tensor, fp8 is not what the flag makes of real weights.
    scheme_ = schemes::named(choice == "fp8" ? "fp8_channel" : choice);
    return;
  }
  const Method* chosen =
      choice.empty() || (choice == kExpertsKernel && is_declared)
          ? nullptr
          : &require_method(choice == kExpertsKernel ? "gptq" : choice, "--quantization");
  if (is_declared) {
    const Method& declared =
        require_method(declared_method(config), "quantization_config: quant_method");
    const Method method = chosen != nullptr ? reconcile(declared, *chosen) : declared;
    scheme_ = method.read(config);
    quantizes_plain_weights_ = method.read == schemes::experts_int8;
  } else if (chosen != nullptr) {
    if (!chosen->quantizes) {
      throw StartupError(
          "--quantization {} needs a checkpoint that is quantized so, and this one has no "
          "quantization_config; fp8, w8a8_fp8, w8a8_int8, experts_int8 and mxfp4 quantize while "
          "loading",
          choice);
    }
    scheme_ = (chosen->read == schemes::fp8 ? schemes::w8a8_fp8 : chosen->read)(config);
    quantizes_plain_weights_ = true;
  }
}

std::unique_ptr<Checkpoint> Quantization::open_checkpoint(
    const std::filesystem::path& model) const {
  if (gguf::is_model_file(model)) {
    return gguf::open_weights(model);
  }
  std::unique_ptr<SafetensorsFiles> files = open_safetensors(model);
  if (!scheme_) {
    return files;
  }
  return read_with_scheme(std::move(files), scheme_, quantizes_plain_weights_);
}

std::unique_ptr<Checkpoint> Quantization::open_dummy(uint64_t seed) const {
  return scheme_ ? draw_with_scheme(scheme_, seed) : sapwood::open_dummy(seed);
}

}  // namespace sapwood
