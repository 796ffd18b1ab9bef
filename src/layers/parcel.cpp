// A parcel holds the experts, then the weights, then the row in blocks, each after its scale.
#include "layers/parcel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "format/e4m3.h"

namespace sapwood {
namespace {

constexpr int kAlignmentBytes = 16;
constexpr int32_t kNoExpert = -1;

constexpr int kFp8Block = 128;
constexpr int kFp8BlockBytes = 4 + kFp8Block;
constexpr int kFp4Block = 16;
constexpr int kFp4BlockBytes = 1 + kFp4Block / 2;
constexpr float kLargestE2M1 = 6;

template <class Value>
std::span<Value> block_at(std::span<Value> row, size_t first, size_t size) {
  return row.subspan(first, std::min(size, row.size() - first));
}

float largest_size(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::fabs(value));
  }
  return largest;
}

float in_units_of(float scale, float value) {
  return scale > 0 ? value / scale : 0;
}

void write_fp8(std::span<const float> row, uint8_t* out) {
  for (size_t first = 0; first < row.size(); first += kFp8Block, out += kFp8BlockBytes) {
    const std::span block = block_at(row, first, kFp8Block);
    const float scale = largest_size(block) / kLargestE4M3;
    std::memcpy(out, &scale, sizeof scale);
    std::ranges::transform(block, out + sizeof scale,
                           [=](float value) { return float_to_e4m3(in_units_of(scale, value)); });
  }
}

void read_fp8(const uint8_t* in, std::span<float> row) {
  for (size_t first = 0; first < row.size(); first += kFp8Block, in += kFp8BlockBytes) {
    const std::span block = block_at(row, first, kFp8Block);
    float scale = 0;
    std::memcpy(&scale, in, sizeof scale);
    std::transform(in + sizeof scale, in + sizeof scale + block.size(), block.begin(),
                   [=](uint8_t code) { return e4m3_to_float(code) * scale; });
  }
}

void write_fp4(std::span<const float> row, uint8_t* out) {
  const float factor = largest_size(row) / (kLargestE2M1 * kLargestE4M3);
  std::memcpy(out, &factor, sizeof factor);
  out += sizeof factor;
  for (size_t first = 0; first < row.size(); first += kFp4Block, out += kFp4BlockBytes) {
    const std::span block = block_at(row, first, kFp4Block);
    out[0] = float_to_e4m3(in_units_of(factor, largest_size(block) / kLargestE2M1));
    const float scale = e4m3_to_float(out[0]) * factor;
    std::array<float, kFp4Block> scaled{};
    std::ranges::transform(block, scaled.begin(),
                           [=](float value) { return in_units_of(scale, value); });
    std::array<uint8_t, kFp4Block> codes{};
    encode_elements(scaled, Element::kE2M1, codes.data());
    for (int index = 0; index < kFp4Block; index += 2) {
      out[1 + index / 2] = static_cast<uint8_t>(codes[index] | codes[index + 1] << 4);
    }
  }
}

void read_fp4(const uint8_t* in, std::span<float> row) {
  const std::array<float, 16>& values = code_table(Element::kE2M1);
  float factor = 0;
  std::memcpy(&factor, in, sizeof factor);
  in += sizeof factor;
  for (size_t first = 0; first < row.size(); first += kFp4Block, in += kFp4BlockBytes) {
    const std::span block = block_at(row, first, kFp4Block);
    const float scale = e4m3_to_float(in[0]) * factor;
    for (size_t index = 0; index < block.size(); ++index) {
      block[index] = values[in[1 + index / 2] >> (index % 2 * 4) & 15] * scale;
    }
  }
}

}  // namespace

int ParcelFormat::bytes() const {
  const int row_bytes = code == Element::kE4M3   ? ceil_div(width, kFp8Block) * kFp8BlockBytes
                        : code == Element::kE2M1 ? 4 + ceil_div(width, kFp4Block) * kFp4BlockBytes
                                                 : width * element_bits(code) / 8;
  return round_up(8 * slots + row_bytes, kAlignmentBytes);
}

void ParcelFormat::pack(std::span<const float> row, Routing routing, std::byte* parcel) const {
  int32_t* experts_end = std::copy_n(routing.experts, slots, reinterpret_cast<int32_t*>(parcel));
  auto* out = reinterpret_cast<uint8_t*>(
      std::copy_n(routing.weights, slots, reinterpret_cast<float*>(experts_end)));
  if (code == Element::kE4M3) {
    write_fp8(row, out);
  } else if (code == Element::kE2M1) {
    write_fp4(row, out);
  } else {
    encode_elements(row, code, out);
  }
}

void ParcelFormat::unpack(const std::byte* parcel, std::span<float> row, Routing routing) const {
  const auto* experts = reinterpret_cast<const int32_t*>(parcel);
  const auto* weights = reinterpret_cast<const float*>(experts + slots);
  const auto* in = reinterpret_cast<const uint8_t*>(weights + slots);
  std::copy_n(experts, slots, routing.experts);
  std::copy_n(weights, slots, routing.weights);
  if (code == Element::kE4M3) {
    read_fp8(in, row);
  } else if (code == Element::kE2M1) {
    read_fp4(in, row);
  } else {
    decode_elements(code, in, row);
  }
}

void ParcelFormat::make_blank(std::byte* parcel) {
  *reinterpret_cast<int32_t*>(parcel) = kNoExpert;
}

bool ParcelFormat::is_blank(const std::byte* parcel) {
  return *reinterpret_cast<const int32_t*>(parcel) == kNoExpert;
}

}  // namespace sapwood
