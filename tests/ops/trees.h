// Trees of drafts for the op cases.
#pragma once

#include <cstdint>
#include <vector>

namespace sapwood {

// The parent of each token of a tree, which comes before it.
using Parents = std::vector<int>;

inline const Parents kTree = {-1, 0, 0, 1, 2, 0, 3, 4, 6};

// As TreeMask wants it.
inline uint64_t skipped_by(const Parents& parents, int node) {
  uint64_t skipped = (uint64_t{1} << node) - 1;
  for (int above = parents[node]; above >= 0; above = parents[above]) {
    skipped ^= uint64_t{1} << (node - 1 - above);
  }
  return skipped;
}

}  // namespace sapwood
