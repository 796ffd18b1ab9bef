// NF4 as bitsandbytes stores it. Blocks run over the flattened matrix.
//
//   weight          N*K/2 bytes in any type, the even column in the high half
//   weight.absmax   the scale of each block, or its index into weight.nested_quant_map; then
//                   scale = map[index] * weight.nested_absmax + nested_offset
//   weight.quant_state.bitsandbytes__nf4   JSON with the shape, the block sizes and that offset
#include <algorithm>
#include <cstring>
#include <numeric>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/uniform_scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

constexpr std::string_view kStateKey = "weight.quant_state.bitsandbytes__nf4";

Config read_state(const StoredWeight& stored) {
  const StoredPart part = stored.part(kStateKey, {"U8"});
  std::string text(part.bytes, '\0');
  part.read(0, std::as_writable_bytes(std::span(text)));
  const Result<Json> json = Json::parse(text);
  if (!json) {
    part.refuse("holds no JSON");
  }
  Config state(*json, part.name);
  if (!std::ranges::equal(state.numbers("shape"), stored.shape())) {
    part.refuse(format("states the shape {}, but the config implies {}",
                       state.json()["shape"].dump(), format_shape(stored.shape())));
  }
  return state;
}

// The scale of each block. Nested ones are widened: their table of 256 values is no kernel's.
class BlockScales {
 public:
  BlockScales(const StoredWeight& stored, const Config& state, int64_t blocks)
      : is_nested_(stored.has("weight.nested_absmax")),
        absmax_(stored.part("weight.absmax", {is_nested_ ? "U8" : "F32"}, {blocks})) {
    if (is_nested_) {
      run_ = state.size("nested_blocksize");
      offset_ = static_cast<float>(state.number("nested_offset"));
      table_ = stored.part("weight.nested_quant_map", {"F32"}, {256}).floats();
      factors_ = stored.part("weight.nested_absmax", {"F32"}, {ceil_div(blocks, run_)}).floats();
    }
  }

  std::vector<float> read(int64_t first, int64_t count) const {
    std::vector<float> scales(count);
    if (!is_nested_) {
      absmax_.read(first * 4, std::as_writable_bytes(std::span(scales)));
      return scales;
    }
    std::vector<uint8_t> indices(count);
    absmax_.read_bytes(first, count, indices.data());
    for (int64_t block = 0; block < count; ++block) {
      scales[block] = table_[indices[block]] * factors_[(first + block) / run_] + offset_;
    }
    return scales;
  }

 private:
  bool is_nested_;
  StoredPart absmax_;
  int run_ = 0;
  float offset_ = 0;
  std::vector<float> table_;
  std::vector<float> factors_;
};

// Where blocks straddle rows, each is handed over as several narrower groups.
void read_block_scales(const StoredWeight& stored, WeightParts& parts) {
  const Config state = read_state(stored);
  const int64_t block = state.size("blocksize");
  const int64_t width = stored.columns();
  const int64_t group = std::gcd(block, width);
  const BlockScales scales(stored, state, ceil_div(stored.rows() * width, block));
  parts.set(Field::kScales, {Element::kF32, static_cast<int>(group)},
            [=](int64_t first_row, int64_t rows, uint8_t* out) {
              const int64_t start = first_row * width;
              const int64_t end = start + rows * width;
              const std::vector<float> values =
                  scales.read(start / block, ceil_div(end, block) - start / block);
              for (int64_t index = start; index < end; index += group, out += sizeof(float)) {
                std::memcpy(out, &values[index / block - start / block], sizeof(float));
              }
            });
}

class Bitsandbytes final : public UniformScheme {
 public:
  explicit Bitsandbytes(const Config& settings) : UniformScheme(settings, named_format("nf4")) {
    const std::string type =
        settings.flag("load_in_8bit", false) ? "int8" : settings.text("bnb_4bit_quant_type", "fp4");
    if (type != "nf4") {
      throw StartupError("quantization_config: bitsandbytes {} is not supported; nf4 is", type);
    }
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!stored.has("weight.absmax")) {
      return std::nullopt;
    }
    const int64_t row_bytes = stored.columns() / 2;
    const StoredPart codes = stored.part("weight", {"U8", "I8", "BF16", "F16", "F32"});
    WeightParts parts;
    read_block_scales(stored, parts);
    if (stored.columns() % 2 != 0 || codes.bytes != stored.rows() * row_bytes) {
      codes.refuse(format("has {} bytes, which are not the codes of {}", codes.bytes,
                          format_shape(stored.shape())));
    }
    parts.set_codes(Element::kNF4, [=](int64_t first, int64_t rows, uint8_t* out) {
      codes.read_bytes(first * row_bytes, rows * row_bytes, out);
      std::for_each_n(out, rows * row_bytes, [](uint8_t& pair) { pair = pair >> 4 | pair << 4; });
    });
    return std::move(parts).finish();
  }
};

}  // namespace

std::shared_ptr<const Scheme> schemes::bitsandbytes(const Config& settings) {
  return std::make_shared<Bitsandbytes>(settings);
}

}  // namespace sapwood
