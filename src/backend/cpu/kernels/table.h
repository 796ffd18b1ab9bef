// All kernels for one unit of arithmetic.
#pragma once

#include "backend/cpu/kernels/cache_token.h"
#include "backend/cpu/kernels/decode.h"
#include "backend/cpu/kernels/encoder.h"
#include "backend/cpu/kernels/prefill.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/recurrence.h"
#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/kernels/widening.h"

SAPWOOD_BEGIN_KERNELS

template <class Unit>
consteval Kernels kernels_of(const char* name) {
  static_assert(ProductTask::kMaxRows % Unit::kTileRowMultiple == 0);
  return {.name = name,
          .tiling = kTilingOf<Unit>,
          .normalize = normalize,
          .pack_input = pack_input<Unit>,
          .multiply = multiply<Unit>,
          .widening = widening_kernels<Unit>(name),
          .cache_token = cache_token<typename Unit::Stored>,
          .decode = Decode<Unit>::run,
          .prefill = Prefill<Unit>::run,
          .soft_cap = soft_cap,
          .largest = largest,
          .mass = mass,
          .encoder = kEncoderKernels,
          .recurrence = kRecurrenceKernels};
}

SAPWOOD_END_KERNELS
