// Cache rows of E4M3 codes, one byte for each value and in their order. Attention widens them a run
// at a time into the blocks that it computes on.
#pragma once

#include "backend/cpu/kernels/blocks.h"
#include "format/e4m3.h"

SAPWOOD_BEGIN_KERNELS

// Rounds as a row of `Stored` would first, so that every back end caches the same codes.
template <class Stored>
void encode_row(const float* values, int count, Word* row) {
  auto* codes = reinterpret_cast<uint8_t*>(row);
  for (int index = 0; index < round_up(count, kBlock); ++index) {
    const float value = index < count ? values[index] : 0;
    codes[index] =
        float_to_e4m3(Stored::kWords == kBlock ? value : bf16_to_float(float_to_bf16(value)));
  }
}

// As e4m3_to_float, but never with a subnormal operand, which some processors take slowly.
inline Floats widen_codes(const uint8_t* source) {
  using Codes = uint8_t __attribute__((vector_size(kLanes)));
  const auto codes = __builtin_convertvector(load<Codes>(source), Integers);
  const Integers size = codes & 0x7f;
  const Floats normal = Floats((size << 20) + (120 << 23));
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9F;
  return Floats(Words(size < 8 ? subnormal : normal) | Words(codes & 0x80) << 24);
}

template <class Stored>
class CodedRows {
 public:
  // Points each of `rows` at a widened copy of itself.
  void widen(const Word* (&rows)[kBlock], int blocks) {
    Word* target = words_;
    for (const Word*& row : rows) {
      const auto* codes = reinterpret_cast<const uint8_t*>(row);
      row = target;
      for (int block = 0; block < blocks; ++block, codes += kBlock, target += Stored::kWords) {
        for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
          Stored::write(target + lane, widen_codes(codes + lane),
                        widen_codes(codes + kHalfBlock + lane));
        }
      }
    }
  }

 private:
  alignas(kLineBytes) Word words_[kBlock * AttentionTask::kMaxHeadSize];
};

SAPWOOD_END_KERNELS
