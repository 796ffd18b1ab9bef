// Cache rows of 8-bit codes, one byte for each value and in their order. Attention widens them a
// run at a time into the blocks that it computes on.
#pragma once

#include "backend/cpu/kernels/blocks.h"
#include "format/cache_code.h"

SAPWOOD_BEGIN_KERNELS

// Rounds as a row of `Stored` would first, so that every back end caches the same codes.
template <class Stored>
void encode_row(CacheCode code, float scale, const float* values, int count, Word* row) {
  auto* codes = reinterpret_cast<uint8_t*>(row);
  for (int index = 0; index < round_up(count, kBlock); ++index) {
    const float value = index < count ? values[index] : 0;
    const float rounded = Stored::kWords == kBlock ? value : bf16_to_float(float_to_bf16(value));
    codes[index] = float_to_code(code, rounded * (1 / scale));
  }
}

// As code_to_float, but never with a subnormal operand, which some processors take slowly.
inline Floats widen_codes(CacheCode code, const uint8_t* source) {
  using Codes = uint8_t __attribute__((vector_size(kLanes)));
  const auto codes = __builtin_convertvector(load<Codes>(source), Integers);
  const Integers size = codes & 0x7f;
  const Floats normal = Floats((size << (23 - mantissa_bits(code))) + (bias_shortfall(code) << 23));
  const Floats subnormal =
      __builtin_convertvector(size, Floats) * (code == CacheCode::kE5M2 ? 0x1p-16F : 0x1p-9F);
  const Floats magnitude = size < 1 << mantissa_bits(code) ? subnormal : normal;
  return Floats(Words(magnitude) | Words(codes & 0x80) << 24);
}

template <class Stored>
class CodedRows {
 public:
  // Points each of `rows` at a widened copy of itself.
  void widen(CacheCode code, const Word* (&rows)[kBlock], int blocks) {
    Word* target = words_;
    for (const Word*& row : rows) {
      const auto* codes = reinterpret_cast<const uint8_t*>(row);
      row = target;
      for (int block = 0; block < blocks; ++block, codes += kBlock, target += Stored::kWords) {
        for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
          Stored::write(target + lane, widen_codes(code, codes + lane),
                        widen_codes(code, codes + kHalfBlock + lane));
        }
      }
    }
  }

 private:
  alignas(kLineBytes) Word words_[kBlock * AttentionTask::kMaxHeadSize];
};

SAPWOOD_END_KERNELS
