#include "checkpoint/gguf/tensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "format/named_formats.h"

namespace sapwood::gguf {
namespace {

// Every packed array in a block is made of runs of `kRun` bytes. A run holds one value in the
// lowest `kBits` bits of each of its bytes, then as many in the next bits, and so on. This ORs
// `count` of them into `out`, from bit `at` on.
template <int kRun, int kBits>
void add_bits(const uint8_t* __restrict packed, int count, uint8_t* __restrict out, int at = 0) {
  for (int run = 0; run < count * kBits / 8; run += kRun) {
    for (int shift = 0; shift < 8; shift += kBits, out += kRun) {
      for (int index = 0; index < kRun; ++index) {
        out[index] |= (packed[run + index] >> shift & ((1 << kBits) - 1)) << at;
      }
    }
  }
}

// Where the next block goes.
struct Target {
  uint8_t* claim(Field field, int bytes) {
    std::memset(fields[field], 0, bytes);
    return std::exchange(fields[field], fields[field] + bytes);
  }
  void copy(Field field, const uint8_t* source, int bytes) {
    std::memcpy(claim(field, bytes), source, bytes);
  }
  // K-quants subtract their minimums.
  void copy_super_blocks(const uint8_t* scale_and_minimum) {
    copy(Field::kSuperScales, scale_and_minimum, 2);
    copy(Field::kSuperOffsets, scale_and_minimum + 2, 2);
    fields[Field::kSuperOffsets][-1] ^= 0x80;
  }

  uint8_t* codes;  // one byte each, zeroed
  FieldPointers fields;
};

void center_scales(uint8_t* scales, int count) {
  std::for_each_n(scales, count, [](uint8_t& scale) { scale -= 32; });
}

// scale | minimum | fifth bits | nibbles
template <int kScaleBytes, bool kHasMinimum, bool kHasFifthBits>
void unpack_simple(const uint8_t* block, Target& out) {
  out.copy(Field::kScales, block, kScaleBytes);
  block += kScaleBytes;
  if constexpr (kHasMinimum) {
    out.copy(Field::kOffsets, std::exchange(block, block + 2), 2);
  }
  if constexpr (kHasFifthBits) {
    add_bits<1, 1>(std::exchange(block, block + 4), 32, out.codes, 4);
  }
  add_bits<16, 4>(block, 32, out.codes);
}

void unpack_q8_0(const uint8_t* block, Target& out) {
  out.copy(Field::kScales, block, 2);
  std::memcpy(out.codes, block + 2, 32);
}

void unpack_q2_k(const uint8_t* block, Target& out) {
  for (int group = 0; group < 16; ++group) {
    *out.claim(Field::kScales, 1) = block[group] & 15;
    *out.claim(Field::kOffsets, 1) = block[group] >> 4;
  }
  add_bits<32, 2>(block + 16, 256, out.codes);
  out.copy_super_blocks(block + 80);
}

void unpack_q3_k(const uint8_t* block, Target& out) {
  add_bits<32, 1>(block, 256, out.codes, 2);
  add_bits<32, 2>(block + 32, 256, out.codes);
  uint8_t* scales = out.claim(Field::kScales, 16);
  add_bits<8, 4>(block + 96, 16, scales);
  add_bits<4, 2>(block + 104, 16, scales, 4);
  center_scales(scales, 16);
  out.copy(Field::kSuperScales, block + 108, 2);
}

// Of eight 6-bit scales and minimums, the last four take their top bits from the first four bytes.
template <bool kHasFifthBits>
void unpack_q4_k(const uint8_t* block, Target& out) {
  out.copy_super_blocks(block);
  const uint8_t* packed = block + 4;
  uint8_t* scales = out.claim(Field::kScales, 8);
  uint8_t* minimums = out.claim(Field::kOffsets, 8);
  for (int group = 0; group < 4; ++group) {
    scales[group] = packed[group] & 63;
    minimums[group] = packed[4 + group] & 63;
    scales[4 + group] = (packed[8 + group] & 15) | packed[group] >> 6 << 4;
    minimums[4 + group] = packed[8 + group] >> 4 | packed[4 + group] >> 6 << 4;
  }
  if constexpr (kHasFifthBits) {
    add_bits<32, 1>(block + 16, 256, out.codes, 4);
  }
  add_bits<32, 4>(block + (kHasFifthBits ? 48 : 16), 256, out.codes);
}

void unpack_q6_k(const uint8_t* block, Target& out) {
  add_bits<64, 4>(block, 256, out.codes);
  add_bits<32, 2>(block + 128, 256, out.codes, 4);
  out.copy(Field::kScales, block + 192, 16);
  out.copy(Field::kSuperScales, block + 208, 2);
}

void unpack_iq4_xs(const uint8_t* block, Target& out) {
  out.copy(Field::kSuperScales, block, 2);
  uint8_t* scales = out.claim(Field::kScales, 8);
  add_bits<1, 2>(block + 2, 8, scales, 4);
  add_bits<1, 4>(block + 4, 8, scales);
  center_scales(scales, 8);
  add_bits<16, 4>(block + 8, 256, out.codes);
}

struct BlockType {
  uint32_t id;
  std::string_view format;
  int values;
  int bytes;
  void (*unpack)(const uint8_t* block, Target& out);
};

constexpr BlockType kBlockTypes[] = {
    {2, "q4_0", 32, 18, unpack_simple<2, false, false>},
    {3, "q4_1", 32, 20, unpack_simple<2, true, false>},
    {6, "q5_0", 32, 22, unpack_simple<2, false, true>},
    {7, "q5_1", 32, 24, unpack_simple<2, true, true>},
    {8, "q8_0", 32, 34, unpack_q8_0},
    {10, "q2_k", 256, 84, unpack_q2_k},
    {11, "q3_k", 256, 110, unpack_q3_k},
    {12, "q4_k", 256, 144, unpack_q4_k<false>},
    {13, "q5_k", 256, 176, unpack_q4_k<true>},
    {14, "q6_k", 256, 210, unpack_q6_k},
    {20, "iq4_nl", 32, 18, unpack_simple<2, false, false>},
    {23, "iq4_xs", 256, 136, unpack_iq4_xs},
    {39, "mxfp4", 32, 17, unpack_simple<1, false, false>},
};

constexpr std::pair<uint32_t, DType> kPlainTypes[] = {
    {0, DType::kF32}, {1, DType::kF16}, {30, DType::kBF16}};

constexpr std::pair<uint32_t, std::string_view> kOtherTypes[] = {
    {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"},
    {22, "IQ2_S"},   {29, "IQ1_M"},  {34, "TQ1_0"},   {35, "TQ2_0"}, {40, "NVFP4"}};

const BlockType* find_block_type(uint32_t id) {
  const BlockType* found = std::ranges::find(kBlockTypes, id, &BlockType::id);
  return found == std::end(kBlockTypes) ? nullptr : found;
}

[[noreturn]] void refuse_type(const Container& container, const std::string& name, uint32_t id) {
  std::string type = format("type {}", id);
  for (const auto& [other, spelling] : kOtherTypes) {
    type = other == id ? spelling : type;
  }
  throw StartupError(
      "tensor {} in {} is stored as {}; supported are F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, "
      "Q5_1, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4",
      name, container.origin(), type);
}

struct BlockReader {
  void operator()(int64_t first, int64_t rows, const FieldPointers& out) const {
    constexpr int64_t kBandRows = 32;
    const int64_t row_bytes = width / type.values * type.bytes;
    std::vector<uint8_t> band(std::min(rows, kBandRows) * row_bytes);
    std::vector<uint8_t> codes(width);
    for (int64_t row = 0; row < rows; ++row) {
      if (row % kBandRows == 0) {
        const std::span wanted(band.data(), std::min(kBandRows, rows - row) * row_bytes);
        container->file.read(offset + (first + row) * row_bytes, std::as_writable_bytes(wanted));
      }
      std::ranges::fill(codes, 0);
      Target target{codes.data(), out.skip(format, width, row)};
      const uint8_t* blocks = &band[row % kBandRows * row_bytes];
      for (int64_t done = 0; done < row_bytes; done += type.bytes, target.codes += type.values) {
        type.unpack(blocks + done, target);
      }
      pack_codes(format, codes, target.fields[Field::kCodes]);
    }
  }

  std::shared_ptr<const Container> container;
  BlockType type;
  WeightFormat format;
  int64_t offset = 0;
  int64_t width = 0;
};

}  // namespace

std::string_view format_name(uint32_t type) {
  const BlockType* found = find_block_type(type);
  return found == nullptr ? "" : found->format;
}

WeightSource read_tensor(const std::shared_ptr<const Container>& container,
                         const std::string& name) {
  if (!container->has(name)) {
    throw StartupError("tensor {} is missing from {}", name, container->origin());
  }
  const TensorEntry& entry = container->tensors.at(name);
  WeightSource source{.name = name, .shape = entry.shape};
  const auto require_bytes = [&](int64_t bytes) {
    if (const int64_t excess = entry.offset + bytes - container->file.bytes(); excess > 0) {
      throw StartupError("{} is cut short: tensor {} ends {} bytes after the file does",
                         container->origin(), name, excess);
    }
  };
  for (const auto& [id, dtype] : kPlainTypes) {
    if (id == entry.type) {
      require_bytes(source.elements() * element_bytes(dtype));
      source.dtype = dtype;
      source.read = [container, start = entry.offset](int64_t offset, std::span<std::byte> out) {
        container->file.read(start + offset, out);
      };
      return source;
    }
  }
  const BlockType* type = find_block_type(entry.type);
  if (type == nullptr) {
    refuse_type(*container, name, entry.type);
  }
  if (source.columns() % type->values != 0) {
    throw StartupError("tensor {} in {} has rows of {} values, which are not whole blocks of {}",
                       name, container->origin(), source.columns(), type->values);
  }
  require_bytes(source.elements() / type->values * type->bytes);
  const WeightFormat& format = named_format(type->format);
  return WeightSource::from_quantized(
      name, entry.shape,
      {.format = format,
       .read = BlockReader{container, *type, format, entry.offset, source.columns()}});
}

}  // namespace sapwood::gguf
