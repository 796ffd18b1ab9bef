// The pages of one cache group. A pool knows how large they are, and nothing of what is inside.
//
// It is layer-major: each layer of each plane has all its pages in one run, which is what a kernel
// indexes. Every run ends with a spare page that padding rows write to.
//
// Recurrent states are copied all the time, so their pool is page-major instead: one run of whole
// pages, in which the `page_bytes` of a view is the distance between them.
#pragma once

#include <cstdint>
#include <vector>

#include "format/cache_layout.h"
#include "format/pool_shape.h"
#include "ops/backend.h"

namespace sapwood {

class Pool {
 public:
  static int64_t bytes(const CacheGroup& group, int pages);

  Pool(Backend& backend, const CacheGroup& group, int pages);

  int pages() const { return pages_; }
  PageId spare_page() const { return PageId(pages_); }
  const std::vector<PlaneMemory>& planes() const { return planes_; }
  PlaneView view(int plane, int layer) const {
    return {planes_[plane].at(layer, 0), planes_[plane].page_stride};
  }

  // Enqueues a copy of every layer of every plane.
  void copy_page(PageId source, PageId target) const;

 private:
  Backend& backend_;
  int pages_;
  Buffer memory_;
  std::vector<PlaneMemory> planes_;
  std::vector<PlaneView> runs_;
};

}  // namespace sapwood
