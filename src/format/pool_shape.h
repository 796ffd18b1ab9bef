// Where the pages of a cache group lie in a block of memory. The pools of all tiers take their size
// and every address from here, and differ only in strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "format/cache_layout.h"

namespace sapwood {

enum class PageOrder : uint8_t {
  kLayerFirst,  // each layer of each plane has its pages in one run
  kPageFirst,   // each page has its planes and their layers in one run
};

// One plane of a pool.
struct PlaneMemory {
  std::byte* data = nullptr;
  int64_t page_bytes = 0;
  int layers = 0;
  int slab_pages = 1;
  int64_t layer_stride = 0;
  int64_t page_stride = 0;
  int64_t slab_stride = 0;

  constexpr std::byte* at(int layer, int page) const {
    return data + page / slab_pages * slab_stride + page % slab_pages * page_stride +
           layer * layer_stride;
  }
};

// A pool is a row of equal slabs, each laid out by itself, so that it can come into use by parts.
class PoolShape {
 public:
  struct Options {
    PageOrder order = PageOrder::kLayerFirst;
    int pages = 0;
    int slab_pages = 0;  // divides `pages`; 0: there is one slab
    int layer_alignment_bytes = 1;
    int slab_alignment_bytes = 1;
  };

  PoolShape(const CacheGroup& group, const Options& options);

  int pages() const { return pages_; }
  int slab_pages() const { return slab_pages_; }
  int64_t slab_bytes() const { return slab_bytes_; }
  int64_t bytes() const { return pages_ / slab_pages_ * slab_bytes_; }

  std::vector<PlaneMemory> planes(std::byte* memory) const;

 private:
  int pages_;
  int slab_pages_;
  int64_t slab_bytes_ = 0;
  std::vector<PlaneMemory> planes_;  // with no `data`
  std::vector<int64_t> offsets_;     // of each plane in a slab
};

}  // namespace sapwood
