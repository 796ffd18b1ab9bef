// The compressed-tensors container. Each of its `config_groups` gives its `targets` one of:
//
//   byte codes  weight [N, K] in E4M3 or int8, even for narrower integers
//   integers    weight_packed int32 [N, K*b/32], each row a stream of codes + 2^(b-1)
//   FP4         weight_packed uint8 [N, K/2]; NVFP4 divides by weight_global_scale
//
// All have weight_scale. Integers may have weight_zero_point, packed down its columns if the codes
// are packed, and weight_g_idx.
#include <algorithm>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

Grid read_blocks(const Config& weights) {
  const int group = std::max(weights.integer("group_size", 0), Grid::kAll);
  const std::string strategy = weights.text("strategy", group > 0 ? "group" : "tensor");
  if (strategy == "tensor" || strategy == "channel") {
    return {Element::kF32, Grid::kAll, strategy == "tensor" ? Grid::kAll : 1};
  }
  if (strategy == "group" || strategy == "tensor_group") {
    return {Element::kBF16, group};
  }
  const std::vector<double> block = weights.numbers("block_structure");
  const auto is_size = [](double size) { return size >= 1 && size <= 1 << 20; };
  if (strategy != "block" || block.size() != 2 || !std::ranges::all_of(block, is_size)) {
    throw StartupError(
        "quantization_config: weights with strategy \"{}\" are not supported; tensor, channel, "
        "group, tensor_group and block with a block_structure are",
        strategy);
  }
  return {Element::kF32, static_cast<int>(block[1]), static_cast<int>(block[0])};
}

Element read_element(const Config& tensor) {
  const int bits = tensor.size("num_bits", 8);
  const std::string type = tensor.text("type", "int");
  if (type == "int") {
    return integer_code(bits);
  }
  if (type != "float" || (bits != 4 && bits != 8)) {
    throw StartupError("quantization_config: type \"{}\" with {} bits is not supported", type,
                       bits);
  }
  return bits == 8 ? Element::kE4M3 : Element::kE2M1;
}

InputFormat read_input_format(const Config& inputs) {
  const Element element = read_element(inputs);
  const bool is_static = inputs.json()["dynamic"] == Json(false) || !inputs.has("dynamic");
  const int group = std::max(inputs.integer("group_size", 0), Grid::kAll);
  return {is_integer(element) ? Element::kI8 : element, group,
          is_static && group == Grid::kAll && inputs.flag("symmetric", true)};
}

WeightFormat read_format(const Config& group) {
  const Config weights = group.section("weights");
  WeightFormat format{.code = read_element(weights), .scales = read_blocks(weights)};
  if (!is_integer(format.code) && !weights.flag("symmetric", true)) {
    throw StartupError("quantization_config: floating-point weights must be symmetric");
  }
  if (!weights.flag("symmetric", true)) {
    format.zeros = {format.code, format.scales.columns};
  } else if (is_unsigned(format.code)) {
    format.zero = 1 << (element_bits(format.code) - 1);
  }
  if (weights.text("strategy", "") == "tensor_group") {
    format.scales.element = Element::kE4M3;
    format.super_scales = named_format("nvfp4").super_scales;
  } else if (!is_integer(format.code) && format.scales.columns == 32) {
    format.scales.element = Element::kE8M0;
  }
  if (group.has("input_activations")) {
    format.inputs = read_input_format(group.section("input_activations"));
  }
  return format;
}

// Signed bytes become codes of `bits` bits.
uint8_t narrowed(uint8_t byte, int bits) {
  return bits == 8 ? byte : (byte + (1 << (bits - 1))) & ((1 << bits) - 1);
}

FieldReader narrowed_rows(const StoredPart& codes, const WeightFormat& format) {
  return [=, width = codes.shape.back()](int64_t first, int64_t rows, uint8_t* out) {
    std::vector<uint8_t> bytes(rows * width);
    codes.read_bytes(first * width, rows * width, bytes.data());
    std::ranges::for_each(bytes,
                          [&](uint8_t& byte) { byte = narrowed(byte, element_bits(format.code)); });
    for (int64_t row = 0; row < rows; ++row) {
      pack_codes(format, std::span(bytes).subspan(row * width, width),
                 out + row * format.row_bytes(Field::kCodes, width));
    }
  };
}

void read_zeros(const StoredWeight& stored, WeightParts& parts) {
  const WeightFormat format = parts.weight.format;
  const int bits = element_bits(format.code);
  const int64_t groups = format.scales.blocks(stored.columns());
  const StoredPart zeros = stored.part("weight_zero_point", {"I8", "I32"});
  const bool is_single = zeros.type == "I8" && zeros.elements() == 1 && groups == 1;
  if (!is_single) {
    zeros.require_shape(
        {zeros.type == "I8" ? stored.rows() : ceil_div(stored.rows() * bits, 32), groups});
  }
  parts.set(Field::kZeros, {format.code, format.scales.columns},
            [=](int64_t first, int64_t rows, uint8_t* out) {
              const TensorCache::Bytes bytes = zeros.whole();
              const bool is_packed = zeros.type == "I32";
              // Byte `index` of the stream that runs down a group's column of words.
              const auto stream = [&](int64_t group, int64_t index) {
                return bytes[(index / 4 * groups + group) * 4 + index % 4];
              };
              for (int64_t row = first; row < first + rows; ++row) {
                const int64_t bit = row * bits;
                for (int64_t group = 0; group < groups; ++group) {
                  if (is_packed) {
                    const int pair = stream(group, bit / 8) | stream(group, (bit + bits - 1) / 8)
                                                                  << 8;
                    *out++ = (pair >> (bit % 8) & ((1 << bits) - 1)) ^ integer_flip(bits);
                  } else {
                    *out++ = narrowed(bytes[is_single ? 0 : row * groups + group], bits);
                  }
                }
              }
            });
}

WeightParts read_codes_and_scales(const StoredWeight& stored, const WeightFormat& format) {
  if (format.code == Element::kE2M1) {
    return read_e2m1(stored, "weight_packed", std::max(format.scales.columns, 1));
  }
  const int bits = element_bits(format.code);
  if (!stored.has("weight_packed")) {
    WeightParts parts = read_byte_codes(stored, {}, format.scales);
    if (bits < 8) {
      parts.set_codes(format.code, narrowed_rows(stored.part("weight", {"I8"}), format));
    }
    return parts;
  }
  const int64_t words = ceil_div(stored.columns() * bits, 32);
  const StoredPart packed = stored.part("weight_packed", {"I32"}, stored.with_columns(words));
  WeightParts parts;
  parts.set_codes(integer_code(bits),
                  unpacked_rows(stored_rows(packed, words * 4), words * 4, bits, stored.columns()));
  read_scales(stored, stored.scales("weight_scale"), Field::kScales, parts, format.scales);
  return parts;
}

class CompressedTensors final : public Scheme {
 public:
  explicit CompressedTensors(const Config& settings) : skipped_(skipped_modules(settings)) {
    const Config groups = settings.section("config_groups");
    for (const auto& [name, value] : groups.json().as_object()) {
      const Config group = groups.section(name);
      if (group.has("weights")) {
        const std::vector<std::string> targets = group.texts("targets");
        groups_.push_back({ModuleList(group, {"targets"}),
                           std::ranges::count(targets, "Linear") > 0,
                           std::ranges::count(targets, "Embedding") > 0, read_format(group)});
      }
    }
  }

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const Group* group = find_group(name);
    const bool applies = group != nullptr && !skipped_.contains(name) &&
                         (is_projection(name, shape) || group->targets.contains(name));
    return applies ? std::optional(group->format) : std::nullopt;
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!stored.has("weight_packed") && !holds_byte_codes(stored)) {
      return std::nullopt;
    }
    // Targets may name classes that only transformers knows.
    const Group* group = groups_.size() == 1 ? groups_.data() : find_group(stored.name());
    if (group == nullptr) {
      throw StartupError("{} is quantized, but no target in config_groups matches it",
                         stored.name());
    }
    const WeightFormat& format = group->format;
    WeightParts parts = read_codes_and_scales(stored, format);
    parts.weight.format.zero = format.zero;
    if (format.zeros) {
      read_zeros(stored, parts);
    }
    if (format.super_scales) {
      read_scales(stored, stored.scales("weight_global_scale"), Field::kSuperScales, parts, {},
                  /*inverse=*/true);
    }
    if (stored.has("weight_g_idx")) {
      sort_by_group(stored.part("weight_g_idx", {"I32"}), stored.columns(), parts);
    }
    read_inputs(stored, format.inputs, parts.weight);
    return std::move(parts).finish();
  }

 private:
  struct Group {
    ModuleList targets;
    bool has_projections = false;
    bool has_embeddings = false;
    WeightFormat format;
  };

  // A name or a pattern goes before a class.
  const Group* find_group(const std::string& name) const {
    auto found = std::ranges::find_if(
        groups_, [&](const Group& group) { return group.targets.contains(name); });
    if (found == groups_.end()) {
      const bool is_embedding = name.find("embed") != std::string::npos;
      found = std::ranges::find(groups_, true,
                                is_embedding ? &Group::has_embeddings : &Group::has_projections);
    }
    return found == groups_.end() ? nullptr : &*found;
  }

  ModuleList skipped_;
  std::vector<Group> groups_;
};

}  // namespace

std::shared_ptr<const Scheme> schemes::compressed_tensors(const Config& settings) {
  const auto refuse_format = [](std::string_view name) {
    throw StartupError(
        "quantization_config: compressed-tensors in the format {} is not supported; "
        "use a checkpoint that is quantized but not sparse",
        name);
  };
  if (const std::string sparsity = settings.section("sparsity_config").text("format", "dense");
      sparsity != "dense") {
    refuse_format(sparsity);
  }
  if (const std::string layout = settings.text("format", "");
      layout == "marlin-24" || layout == "lut-b") {
    refuse_format(layout);
  }
  if (!settings.section("transform_config").json().as_object().empty()) {
    throw StartupError("quantization_config: a transform_config is not supported");
  }
  return std::make_shared<CompressedTensors>(settings);
}

}  // namespace sapwood
