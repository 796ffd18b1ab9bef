// QoQ, the W4A8 scheme of QServe. "qweight" int8 [N, K/2] holds tiles of 32 x 32 codes, each in the
// order in which a warp reads it.
//
//   per row    value = code * s1_scales - s1_szeros                both [N]
//   per group  value = (code * s2_scales + s2_zeros) * s1_scales   the s2 are int8 [K/g, N]
#include <algorithm>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/uniform_scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

constexpr int64_t kTile = 32;
constexpr int64_t kTileBytes = kTile * kTile / 2;

// Row 16a + 8b + c and column 16d + 4e + f of a tile lie in nibble a of byte
// 64c + 16e + 8d + 4b + f.
void read_codes(const StoredPart& qweight, int64_t first, int64_t rows, uint8_t* out) {
  const int64_t row_bytes = qweight.shape[1];
  std::vector<uint8_t> band(kTile * row_bytes);
  for (int64_t row = first; row < first + rows; ++row) {
    if (row == first || row % kTile == 0) {
      qweight.read_bytes(row / kTile * std::ssize(band), std::ssize(band), band.data());
    }
    const int64_t shift = row % kTile / 16 * 4;
    const uint8_t* own = &band[row % 8 * 64 + row % 16 / 8 * 4];
    for (int64_t column = 0; column < 2 * row_bytes; column += 2) {
      const uint8_t* pair = own + column / kTile * kTileBytes + column % 16 / 4 * 16 +
                            column % kTile / 16 * 8 + column % 4;
      *out++ = static_cast<uint8_t>((pair[0] >> shift & 15) | (pair[1] >> shift & 15) << 4);
    }
  }
}

// Row 8a + b of a tile has place 4b + a.
void read_groups(const StoredPart& part, int64_t first, int64_t rows, uint8_t* out) {
  const TensorCache::Bytes stored = part.whole();
  for (int64_t row = first; row < first + rows; ++row) {
    const int64_t place = row / kTile * kTile + row % 8 * 4 + row % kTile / 8;
    for (int64_t group = 0; group < part.shape[0]; ++group) {
      *out++ = stored[group * part.shape[1] + place];
    }
  }
}

FieldReader negated_halves(FieldReader read) {
  return [read = std::move(read)](int64_t first, int64_t rows, uint8_t* out) {
    read(first, rows, out);
    for (int64_t row = 0; row < rows; ++row) {
      out[2 * row + 1] ^= 0x80;
    }
  };
}

class Qoq final : public UniformScheme {
 public:
  explicit Qoq(const Config& settings) : UniformScheme(settings, named_format("qoq")) {
    const int bits = settings.size("wbits", 4);
    const int group = settings.integer("group_size", 128);
    if (bits != 4 || (group != -1 && group != 128)) {
      throw StartupError(
          "quantization_config: qoq needs wbits 4 and group_size -1 or 128, not {} and {}", bits,
          group);
    }
    if (group == -1) {
      format_ = named_format("qoq_channel");
    }
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!stored.has("qweight")) {
      return std::nullopt;
    }
    const int64_t rows = stored.rows();
    const StoredPart qweight = stored.part("qweight", {"I8"}, {rows, stored.columns() / 2});
    if (rows % kTile != 0 || stored.columns() % kTile != 0) {
      qweight.refuse("is not made of whole tiles of 32 x 32 codes");
    }
    const auto halves = [&](std::string_view key) {
      return stored_rows(stored.part(key, {"F16"}, {rows}), 2);
    };
    const auto groups = [&](std::string_view key) {
      const Shape shape = {format_.scales.blocks(stored.columns()), rows};
      return std::bind_front(read_groups, stored.part(key, {"I8"}, shape));
    };
    WeightParts parts{.weight = {.format = format_}};
    parts.set_codes(Element::kU4, std::bind_front(read_codes, qweight));
    if (format_.super_scales) {
      parts.set(Field::kScales, format_.scales, groups("s2_scales"));
      parts.set(Field::kOffsets, format_.offsets, groups("s2_zeros"));
      parts.set(Field::kSuperScales, format_.super_scales, halves("s1_scales"));
      parts.set(Field::kSuperOffsets, format_.super_offsets, halves("s1_scales"));
    } else {
      parts.set(Field::kScales, format_.scales, halves("s1_scales"));
      parts.set(Field::kOffsets, format_.offsets, negated_halves(halves("s1_szeros")));
    }
    return std::move(parts).finish();
  }
};

}  // namespace

std::shared_ptr<const Scheme> schemes::qoq(const Config& settings) {
  return std::make_shared<Qoq>(settings);
}

}  // namespace sapwood
