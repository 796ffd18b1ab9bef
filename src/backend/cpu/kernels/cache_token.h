// What happens to a token before it attends: norms, rotation and the write to the cache.
//
// A call takes all heads of one token, which lie as queries, keys and values in one row of floats.
// It makes a few passes over each, except that 8-bit codes are rounded one at a time.
#pragma once

#include <algorithm>

#include "backend/cpu/kernels/coded_rows.h"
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
    if (head >= spec.query_heads || !spec.chunks) {
      rotate(qkv + head * size, angles, spec.rotary_size / 2);
    }
  }
  const float* keys = qkv + spec.query_heads * size;
  const float* values = keys + spec.kv_heads * size;
  const auto write = [&](const float* head, float scale, Word* row) {
    cache.code != CacheCode::kNone ? encode_row<Stored>(cache.code, scale, head, size, row)
                                   : pack_row<Stored>(head, size, 1, nullptr, row);
  };
  for (cache.head = 0; cache.head < spec.kv_heads; ++cache.head) {
    write(keys + cache.head * size, spec.key_scale, cache.key(position));
    write(values + cache.head * size, spec.value_scale, cache.value(position));
  }
}

// Packs one query of a task, scaled, as it meets the keys of the span that holds position `key`.
template <class Input>
void pack_query(const AttentionTask& task, int token, int head, int key, Word* target,
                int64_t block_stride = Input::kWords) {
  const AttentionSpec& spec = task.spec;
  const float* query = task.queries.row<float>(token) + head * spec.head_size;
  float rotated[AttentionTask::kMaxHeadSize];
  if (spec.chunks) {
    const int rotation = spec.chunks.rotation(task.query_position + token, key);
    std::copy_n(query, spec.head_size, rotated);
    rotate(rotated, task.angles.row<float>(token) + rotation * spec.rotary_size,
           spec.rotary_size / 2);
  }
  pack_row<Input>(spec.chunks ? rotated : query, spec.head_size, spec.scale * spec.key_scale,
                  nullptr, target, block_stride);
}

SAPWOOD_END_KERNELS
