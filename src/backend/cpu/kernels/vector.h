// Vectors of the instruction set being compiled, and the few operations that need intrinsics.
//
// Each file in isa/ defines SAPWOOD_ISA (a namespace), SAPWOOD_ISA_FEATURES and SAPWOOD_ISA_LANES,
// and includes the kernels. Wide instructions are switched on between the two macros below, never
// by a compiler flag, so an inline function of any other header stays plain x86-64, whichever copy
// of it the linker keeps.
#pragma once

#include <immintrin.h>

#include <cstring>
#include <limits>

#include "backend/cpu/kernels.h"

#define SAPWOOD_PRAGMA_TEXT(text) _Pragma(#text)
#define SAPWOOD_PRAGMA(text) SAPWOOD_PRAGMA_TEXT(text)

// clang-format off
#ifdef __clang__
#define SAPWOOD_BEGIN_KERNELS \
  SAPWOOD_PRAGMA(clang attribute push(__attribute__((target(SAPWOOD_ISA_FEATURES))), \
                                      apply_to = function)) \
  namespace sapwood::cpu::SAPWOOD_ISA {
#define SAPWOOD_END_KERNELS } SAPWOOD_PRAGMA(clang attribute pop)
#else
#define SAPWOOD_BEGIN_KERNELS \
  SAPWOOD_PRAGMA(GCC push_options) SAPWOOD_PRAGMA(GCC target(SAPWOOD_ISA_FEATURES)) \
  namespace sapwood::cpu::SAPWOOD_ISA {
#define SAPWOOD_END_KERNELS } SAPWOOD_PRAGMA(GCC pop_options)
#endif
// clang-format on

// For loops over arrays that must live in registers.
#define SAPWOOD_UNROLL SAPWOOD_PRAGMA(GCC unroll 32)

SAPWOOD_BEGIN_KERNELS

constexpr int kLanes = SAPWOOD_ISA_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Integers = int32_t __attribute__((vector_size(kLanes * 4)));

template <class Vector = Floats>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

inline Floats splat(float value) {
  return value - Floats{};
}

inline Floats max(Floats kept, Floats other) {
  return other > kept ? other : kept;  // so a NaN in `other` is dropped
}

// `load_first` and `store_first` touch `count` lanes, be that negative or more than there are.
#if SAPWOOD_ISA_LANES == 16

constexpr Integers kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline Floats fma(Floats left, Floats right, Floats addend) {
  return _mm512_fmadd_ps(left, right, addend);
}

inline __mmask16 first_lanes(int count) {
  return _mm512_cmplt_epi32_mask(__m512i(kLaneIndex), _mm512_set1_epi32(count));
}

inline Floats load_first(const float* source, int count) {
  return count >= kLanes ? load(source) : Floats(_mm512_maskz_loadu_ps(first_lanes(count), source));
}

inline void store_first(float* target, Floats vector, int count) {
  count >= kLanes ? store(target, vector)
                  : _mm512_mask_storeu_ps(target, first_lanes(count), vector);
}

inline Floats even_lanes(Floats low, Floats high) {
  return __builtin_shufflevector(low, high, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28,
                                 30);
}

inline Floats odd_lanes(Floats low, Floats high) {
  return __builtin_shufflevector(low, high, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29,
                                 31);
}

#else

constexpr Integers kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

inline Floats fma(Floats left, Floats right, Floats addend) {
  return _mm256_fmadd_ps(left, right, addend);
}

inline __m256i first_lanes(int count) {
  return __m256i(kLaneIndex < count);
}

inline Floats load_first(const float* source, int count) {
  return count >= kLanes ? load(source) : Floats(_mm256_maskload_ps(source, first_lanes(count)));
}

inline void store_first(float* target, Floats vector, int count) {
  count >= kLanes ? store(target, vector) : _mm256_maskstore_ps(target, first_lanes(count), vector);
}

inline Floats even_lanes(Floats low, Floats high) {
  return __builtin_shufflevector(low, high, 0, 2, 4, 6, 8, 10, 12, 14);
}

inline Floats odd_lanes(Floats low, Floats high) {
  return __builtin_shufflevector(low, high, 1, 3, 5, 7, 9, 11, 13, 15);
}

#endif

inline float sum_of_lanes(Floats vector) {
  SAPWOOD_UNROLL
  for (int width = kLanes; width > 1; width /= 2) {
    vector = even_lanes(vector, vector) + odd_lanes(vector, vector);
  }
  return vector[0];
}

inline float largest_lane(Floats vector) {
  SAPWOOD_UNROLL
  for (int width = kLanes; width > 1; width /= 2) {
    vector = max(even_lanes(vector, vector), odd_lanes(vector, vector));
  }
  return vector[0];
}

// Lane i becomes the sum of the lanes of `vectors[i]`.
template <int kCount>
[[gnu::always_inline]] inline Floats sum_of_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats low = sum_of_each<kCount / 2>(vectors);
    const Floats high = sum_of_each<kCount / 2>(vectors + kCount / 2);
    return even_lanes(low, high) + odd_lanes(low, high);
  }
}

// Lane j of `vectors[i]` trades places with lane i of `vectors[j]`.
[[gnu::always_inline]] inline void transpose(Floats (&vectors)[kLanes]) {
  SAPWOOD_UNROLL
  for (int width = kLanes; width > 1; width /= 2) {
    Floats dealt[kLanes];
    SAPWOOD_UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      dealt[pair] = even_lanes(vectors[2 * pair], vectors[2 * pair + 1]);
      dealt[kLanes / 2 + pair] = odd_lanes(vectors[2 * pair], vectors[2 * pair + 1]);
    }
    SAPWOOD_UNROLL
    for (int index = 0; index < kLanes; ++index) {
      vectors[index] = dealt[index];
    }
  }
}

// Within 3e-7 of the truth. Exactly 0 below -80, which keeps denormals out of later products.
inline Floats exp(Floats x) {
  const Floats rounder = splat(0x1.8p23F);  // adding it leaves the nearest integer in the low bits
  x = x > 88.0F ? splat(88.0F) : x;
  const Floats shifted = fma(x, splat(1.44269504F), rounder);
  const Floats power = shifted - rounder;
  const Floats rest = fma(power, splat(-1.42860682e-6F), fma(power, splat(-0.693145752F), x));
  Floats series = splat(1.0F / 720);
  SAPWOOD_UNROLL
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, rest, splat(coefficient));
  }
  const auto scale = Floats((Words(shifted) + 127) << 23);
  return x < -80.0F ? Floats{} : series * scale;
}

inline Floats sigmoid(Floats x) {
  return 1.0F / (1.0F + exp(-x));
}

// GELU in its tanh form is x times the sigmoid of this, since 1 + tanh(y) = 2 * sigmoid(2 * y).
inline Floats gelu_logit(Floats x) {
  return x * fma(x * x, splat(0.0713548163F), splat(1.59576912F));
}

// cap * tanh(x / cap)
inline Floats capped(Floats x, float cap) {
  return fma(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap));
}

// In assembly, because g++ deletes a loop that holds nothing but __builtin_prefetch.
inline void prefetch(const void* address) {
  asm volatile("prefetcht1 %a0" ::"p"(address));
}

SAPWOOD_END_KERNELS
