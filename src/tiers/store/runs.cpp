#include "tiers/store/runs.h"

#include <algorithm>

namespace sapwood::store {

size_t run_length(std::span<const StorePage> pages, int64_t bytes, int64_t most) {
  int64_t largest = 1;
  for (const StorePage& page : pages) {
    largest = std::max(largest, page.bytes());
  }
  return std::clamp<int64_t>(bytes / largest, 1, most);
}

}  // namespace sapwood::store
