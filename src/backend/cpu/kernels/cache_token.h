// What happens to a token before it attends: norms, rotation and the write to the cache.
#pragma once

#include "backend/cpu/kernels/blocks.h"
#include "backend/cpu/kernels/rows.h"

SAPWOOD_BEGIN_KERNELS

inline void rotate(float* head, const float* angles, int pairs) {
  for (int pair = 0; pair < pairs; pair += kLanes) {
    const int left = pairs - pair;
    const Floats cosines = load_first(angles + pair, left);
    const Floats sines = load_first(angles + pairs + pair, left);
    const Floats first = load_first(head + pair, left);
    const Floats second = load_first(head + pairs + pair, left);
    store_first(head + pair, first * cosines - second * sines, left);
    store_first(head + pairs + pair, second * cosines + first * sines, left);
  }
}

template <class Stored>
void cache_token(const AttentionSpec& spec, float* qkv, const float* angles, CachedHead cache,
                 int position) {
  const int size = spec.head_size;
  for (int head = 0; head < spec.query_heads + spec.kv_heads; ++head) {
    if (const Norm& norm = head < spec.query_heads ? spec.query_norm : spec.key_norm) {
      normalize(norm, qkv + head * size, size, qkv + head * size, false);
    }
    rotate(qkv + head * size, angles, spec.rotary_size / 2);
  }
  const float* keys = qkv + spec.query_heads * size;
  const float* values = keys + spec.kv_heads * size;
  for (cache.head = 0; cache.head < spec.kv_heads; ++cache.head) {
    pack_row<Stored>(keys + cache.head * size, size, 1, nullptr, cache.key(position));
    pack_row<Stored>(values + cache.head * size, size, 1, nullptr, cache.value(position));
  }
}

SAPWOOD_END_KERNELS
