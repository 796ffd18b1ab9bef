// AWQ in its GEMM layout, where value = (code - zero) * scale:
//
//   qweight  int32 [K, N/8]    eight rows a word, in the order 0 2 4 6 1 3 5 7
//   qzeros   int32 [K/g, N/8]  likewise
//   scales   [K/g, N]
#include <algorithm>
#include <cstring>

#include "checkpoint/schemes/fields.h"
#include "checkpoint/schemes/uniform_scheme.h"
#include "format/named_formats.h"

namespace sapwood {
namespace {

constexpr int nibble_of_row(int64_t row) {
  return static_cast<int>(row % 2 * 4 + row % 8 / 2);
}

// Exchanges nibble j of word i with nibble i of word j.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto exchange = [&](int distance, uint32_t mask) {
#pragma GCC unroll 8
    for (int word = 0; word < 8; ++word) {
      if ((word & distance) == 0) {
        const uint32_t change = (words[word] >> 4 * distance ^ words[word + distance]) & mask;
        words[word] ^= change << 4 * distance;
        words[word + distance] ^= change;
      }
    }
  };
  exchange(4, 0x0000ffff);
  exchange(2, 0x00ff00ff);
  exchange(1, 0x0f0f0f0f);
}

// Works in tiles of 8 x 8 codes, across a band of rows that stays in the cache.
void read_codes(const StoredPart& qweight, int64_t first, int64_t rows, uint8_t* out) {
  constexpr int64_t kBandRows = 64;
  const TensorCache::Bytes stored = qweight.whole();
  const int64_t width = qweight.shape[0];
  const int64_t stride = qweight.shape[1] * 4;
  for (int64_t band = first / 8 * 8; band < first + rows; band += kBandRows) {
    for (int64_t column = 0; column < width; column += 8) {
      for (int64_t tile = band; tile < std::min(band + kBandRows, first + rows); tile += 8) {
        std::array<uint32_t, 8> words{};
        for (int index = 0; index < 8; ++index) {
          std::memcpy(&words[index], &stored[(column + index) * stride + tile / 2], 4);
        }
        transpose_nibbles(words);
        for (int64_t row = std::max(tile, first); row < std::min(tile + 8, first + rows); ++row) {
          std::memcpy(out + ((row - first) * width + column) / 2, &words[nibble_of_row(row)], 4);
        }
      }
    }
  }
}

void read_zeros(const StoredPart& qzeros, int64_t first, int64_t rows, uint8_t* out) {
  const TensorCache::Bytes stored = qzeros.whole();
  for (int64_t row = first; row < first + rows; ++row) {
    for (int64_t group = 0; group < qzeros.shape[0]; ++group) {
      const int64_t nibble = (group * qzeros.shape[1] + row / 8) * 8 + nibble_of_row(row);
      *out++ = stored[nibble / 2] >> (nibble % 2 * 4) & 15;
    }
  }
}

class Awq final : public UniformScheme {
 public:
  explicit Awq(const Config& settings) : UniformScheme(settings, named_format("awq")) {
    if (const int bits = settings.size("bits", settings.size("w_bit", 4)); bits != 4) {
      throw StartupError("quantization_config: awq with {} bits is not supported; 4 are", bits);
    }
    const std::string layout = settings.text("version", settings.text("format", "gemm"));
    if (layout != "gemm" && layout != "GEMM") {
      throw StartupError("quantization_config: awq version \"{}\" is not supported; gemm is",
                         layout);
    }
    const int group = settings.integer("group_size", settings.integer("q_group_size", 128));
    format_.scales.columns = format_.zeros.columns = std::max(group, Grid::kAll);
  }

  std::optional<QuantizedWeight> read(const StoredWeight& stored) const override {
    if (!stored.has("qweight")) {
      return std::nullopt;
    }
    const int64_t width = stored.columns();
    const int64_t groups = format_.scales.blocks(width);
    const int64_t words = ceil_div(stored.rows(), 8);
    const StoredPart qweight = stored.part("qweight", {"I32"}, {width, words});
    if (width % 8 != 0) {
      qweight.refuse("must have a multiple of 8 inputs");
    }
    const StoredPart scales =
        stored.part("scales", {"F16", "BF16", "F32"}, {groups, stored.rows()});
    WeightParts parts;
    parts.set_codes(Element::kU4, std::bind_front(read_codes, qweight));
    parts.set(Field::kScales, {scales.scale_element(), format_.scales.columns},
              transposed_rows(scales));
    parts.set(Field::kZeros, format_.zeros,
              std::bind_front(read_zeros, stored.part("qzeros", {"I32"}, {groups, words})));
    return std::move(parts).finish();
  }
};

}  // namespace

std::shared_ptr<const Scheme> schemes::awq(const Config& settings) {
  return std::make_shared<Awq>(settings);
}

}  // namespace sapwood
