// Loading a vector from narrower elements, which need not be aligned. Bytes are signed.
#pragma once

#include "backend/cpu/kernels/vector.h"

SAPWOOD_BEGIN_KERNELS

#if SAPWOOD_ISA_LANES == 16

inline Integers load_bytes(const uint8_t* source) {
  return Integers(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source)));
}
inline Floats load_float16(const uint8_t* source) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
}
inline Floats load_bfloat16(const uint8_t* source) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source))) << 16);
}

#else

inline Integers load_bytes(const uint8_t* source) {
  return Integers(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
inline Floats load_float16(const uint8_t* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}
inline Floats load_bfloat16(const uint8_t* source) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(source))) << 16);
}

#endif

SAPWOOD_END_KERNELS
