// Dual-chunk attention, which lets Qwen models read far beyond the distances they were trained on.
//
// Positions form chunks of `period`. A key rotates by its place within its chunk. A query has three
// rotations: for the keys of its own chunk, of the one before, and of all older ones. Kernels walk
// a query's keys in spans, one for each chunk, under a single softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

namespace sapwood {

// With no period, there is one rotation, by the true position, and one span.
struct DualChunk {
  static constexpr int kKeyRotation = 0;
  static constexpr int kQueryRotations = 3;  // numbered from 1

  int period = 0;
  int farthest = 0;        // the largest position that a query takes
  int trained_tokens = 0;  // if not 0, the logits of later queries grow with their position

  constexpr explicit operator bool() const { return period > 0; }
  bool operator==(const DualChunk&) const = default;

  constexpr int rotations() const { return period > 0 ? 1 + kQueryRotations : 1; }

  // The one that a query at position `query` takes for a key at position `key`.
  constexpr int rotation(int query, int key) const {
    return period > 0 ? 1 + std::clamp(query / period - key / period, 0, 2) : 0;
  }

  // Where the span that holds `key` ends.
  constexpr int span_end(int key) const {
    return period > 0 ? (key / period + 1) * period : std::numeric_limits<int>::max();
  }

  constexpr int rotated_position(int rotation, int position) const {
    if (rotation < 2) {
      return period > 0 ? position % period : position;
    }
    return std::min(period + (rotation == 2 ? position % period : period - 1), farthest);
  }

  // Scales a rotation's cosines and sines, and so the logits.
  constexpr float magnitude(int rotation, int position) const {
    const bool grows = rotation != kKeyRotation && trained_tokens > 0 && position >= trained_tokens;
    return grows ? 1 + 0.1F * logf(static_cast<float>(position + 1) / trained_tokens) : 1;
  }
};

}  // namespace sapwood
