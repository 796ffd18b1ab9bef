// The random part of sampling, shared by every back end.
//
// A draw is the token with the largest `logit / temperature + gumbel_noise(...)` among those that
// pass the filters, the lower id first among equals. That follows the filtered softmax exactly,
// needs no sort and no running sum, and depends on nothing else in the batch.
//
// Each filter keeps the logits at or above some threshold, so tokens that tie stay together:
//   top-k  keeps a token if fewer than k logits are greater;
//   top-p  then keeps it if the greater ones hold less than p of the mass that top-k kept;
//   min-p  keeps it if its probability is at least p times the largest.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/arithmetic.h"

#ifdef __CUDACC__
#define SAPWOOD_PORTABLE __host__ __device__
#else
#define SAPWOOD_PORTABLE
#endif

namespace sapwood {

// `position` is the one that the drawn token will take.
constexpr uint64_t noise_stream(uint64_t seed, int32_t position) {
  return random_bits(mix_bits(seed), static_cast<uint64_t>(position));
}

// Lies between -2.9 and 23.6. The uniform number is finest near 0, where the noise is largest, so
// that rare tokens keep their true share.
SAPWOOD_PORTABLE inline float gumbel_noise(uint64_t stream, int32_t token) {
  const auto bits = static_cast<uint32_t>(random_bits(stream, static_cast<uint64_t>(token)) >> 32);
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

}  // namespace sapwood
