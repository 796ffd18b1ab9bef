// Cache rows of 8-bit codes, one byte for each value and in their order. Attention widens them a
// run at a time into the blocks that it computes on.
#pragma once

#include "backend/cpu/kernels/blocks.h"
#include "backend/cpu/kernels/narrow_loads.h"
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
  const Integers codes = load_bytes(source);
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
  using Rows = const Word* [kBlock];

  // Points each row at a widened copy of itself.
  void widen(const CachedHead& cache, Rows& keys, Rows& values, int blocks) {
    if (cache.packing.latent_size == 0) {
      widen(cache.code, keys, blocks, keys_);
      widen(cache.code, values, blocks, values_);
      return;
    }
    for (int row = 0; row < kBlock; ++row) {  // a latent is both key and value
      Word* target = keys_ + row * blocks * Stored::kWords;
      widen_latent(cache.packing, reinterpret_cast<const uint8_t*>(keys[row]), target);
      keys[row] = values[row] = target;
    }
  }

 private:
  static void widen(CacheCode code, Rows& rows, int blocks, Word* target) {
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

  // The latent is made of whole groups, and the rotary key of whole blocks.
  static void widen_latent(PackedLatentRow packing, const uint8_t* row, Word* target) {
    for (int start = 0; start < packing.latent_size; start += kBlock, target += Stored::kWords) {
      const auto scale = load<float>(row + packing.scales_offset() + start / kScaleGroup * 4);
      for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
        const uint8_t* codes = row + start + lane;
        Stored::write(target + lane, scale * widen_codes(CacheCode::kE4M3, codes),
                      scale * widen_codes(CacheCode::kE4M3, codes + kHalfBlock));
      }
    }
    for (int start = 0; start < packing.rotary_size; start += kBlock, target += Stored::kWords) {
      for (int lane = 0; lane < kHalfBlock; lane += kLanes) {
        const uint8_t* values = row + packing.rotary_offset() + 2 * (start + lane);
        Stored::write(target + lane, load_bfloat16(values), load_bfloat16(values + 2 * kHalfBlock));
      }
    }
  }

  alignas(kLineBytes) Word keys_[kBlock * AttentionTask::kMaxHeadSize];
  alignas(kLineBytes) Word values_[kBlock * AttentionTask::kMaxHeadSize];
};

SAPWOOD_END_KERNELS
