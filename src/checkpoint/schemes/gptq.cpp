// GPTQ with b bits, where value = (code - zero) * scale:
//
//   qweight  int32 [K*b/32, N]    each column is a stream of one row's codes
//   qzeros   int32 [K/g, N*b/32]  each row is a stream; version 1 stores every zero less 1
//   scales   [K/g, N]
//   g_idx    int32 [K]            the group of each input, shuffled by activation order
#include <algorithm>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"

namespace sapwood {
namespace {

struct Zeros {
  // Of one group, in the codes' own type.
  void read_group(const uint8_t* stored, int64_t group, int64_t first,
                  std::span<uint8_t> out) const {
    unpack_bits(stored + group * qzeros.shape[1] * 4, bits, first, out);
    for (uint8_t& zero : out) {
      zero = ((zero + excess) & ((1 << bits) - 1)) ^ integer_flip(bits);
    }
  }

  bool all_equal(int64_t rows, int zero) const {
    const TensorCache::Bytes stored = qzeros.whole();
    std::vector<uint8_t> zeros(rows);
    for (int64_t group = 0; group < qzeros.shape[0]; ++group) {
      read_group(stored.get(), group, 0, zeros);
      if (std::ranges::count(zeros, zero) != rows) {
        return false;
      }
    }
    return true;
  }

  void operator()(int64_t first, int64_t rows, uint8_t* out) const {
    const TensorCache::Bytes stored = qzeros.whole();
    std::vector<uint8_t> zeros(rows);
    for (int64_t group = 0; group < qzeros.shape[0]; ++group) {
      read_group(stored.get(), group, first, zeros);
      for (int64_t row = 0; row < rows; ++row) {
        out[row * qzeros.shape[0] + group] = zeros[row];
      }
    }
  }

  StoredPart qzeros;
  int bits = 0;
  int excess = 0;
};

constexpr int middle_code(int bits) {
  return bits == 8 ? 0 : 1 << (bits - 1);
}

class Gptq final : public Scheme {
 public:
  explicit Gptq(const Config& settings)
      : bits_(settings.size("bits", 4)),
        group_(std::max(settings.integer("group_size", 128), Grid::kAll)),
        is_symmetric_(settings.flag("sym", true)),
        quantizes_head_(settings.flag("lm_head", false)),
        skipped_(skipped_modules(settings)) {
    integer_code(bits_);
    const std::string layout =
        settings.flag("is_marlin_format", false)
            ? "marlin"
            : settings.text("checkpoint_format", settings.text("format", "gptq"));
    if (layout != "gptq" && layout != "gptq_v2") {
      throw StartupError(
          "quantization_config: gptq with checkpoint_format \"{}\" is not supported; use the gptq "
          "or gptq_v2 checkpoint that it was repacked from",
          layout);
    }
    zero_excess_ = layout == "gptq" ? 1 : 0;
    // Other rules change the bits or groups of some modules, which their tensors show.
    const Config rules = settings.section("dynamic");
    for (const auto& [rule, changes] : rules.json().as_object()) {
      if (rule.starts_with("-:")) {
        skipped_.add("re:" + rule.substr(2));
      }
    }
  }

  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const override {
    const bool applies =
        is_projection(name, shape) || (quantizes_head_ && name == "lm_head.weight");
    if (!applies || skipped_.contains(name)) {
      return std::nullopt;
    }
    const Element code = integer_code(bits_);
    return WeightFormat{.code = code,
                        .zero = is_symmetric_ ? middle_code(bits_) : 0,
                        .scales = {Element::kF16, group_},
                        .zeros = is_symmetric_ ? Grid{} : Grid{code, group_}};
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!stored.has("qweight")) {
      return std::nullopt;
    }
    const int64_t width = stored.columns();
    const StoredPart qweight = stored.part("qweight", {"I32"});
    const StoredPart scales = stored.part("scales", {"F16", "BF16", "F32"});
    const int64_t groups = ceil_div(scales.elements(), stored.rows());
    const auto bits = static_cast<int>(
        std::clamp<int64_t>(qweight.elements() / stored.rows() * 32 / width, 2, 8));
    const int64_t words = ceil_div(width * bits, 32);
    qweight.require_shape({words, stored.rows()});
    scales.require_shape({groups, stored.rows()});
    const int group = group_columns(scales, width, groups, group_);

    WeightParts parts;
    parts.set_codes(integer_code(bits),
                    unpacked_rows(transposed_rows(qweight), words * 4, bits, width));
    parts.set(Field::kScales, {scales.scale_element(), group}, transposed_rows(scales));
    const Zeros zeros{stored.part("qzeros", {"I32"}, {groups, ceil_div(stored.rows() * bits, 32)}),
                      bits, zero_excess_};
    if (is_symmetric_ && zeros.all_equal(stored.rows(), middle_code(bits))) {
      parts.weight.format.zero = middle_code(bits);
    } else {
      parts.set(Field::kZeros, {integer_code(bits), group}, zeros);
    }
    if (stored.has("g_idx") && groups > 1) {
      sort_by_group(stored.part("g_idx", {"I32"}), width, parts);
    }
    return std::move(parts).finish();
  }

 private:
  int bits_;
  int group_;
  bool is_symmetric_;
  bool quantizes_head_;
  int zero_excess_ = 0;
  ModuleList skipped_;
};

}  // namespace

std::shared_ptr<const Scheme> schemes::gptq(const Config& settings) {
  return std::make_shared<Gptq>(settings);
}

}  // namespace sapwood
