// Which rows of a pool hold which picture's features. Rows need not be neighbours, so nothing
// fragments, and the picture that was used longest ago gives way.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "base/sha256.h"

namespace sapwood {

class FeatureCache {
 public:
  explicit FeatureCache(int rows);

  // Both count as a use, and give a row for each token. `find` gives none for an unknown picture.
  std::span<const int32_t> find(const Digest& hash);
  std::span<const int32_t> insert(const Digest& hash, int tokens);

 private:
  struct Entry {
    Digest hash;
    std::vector<int32_t> rows;
  };

  std::vector<int32_t> free_rows_;
  std::list<Entry> entries_;  // the last used first
  std::map<Digest, std::list<Entry>::iterator> by_hash_;
};

}  // namespace sapwood
