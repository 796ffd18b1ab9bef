#include "format/pool_shape.h"

#include "base/arithmetic.h"
#include "base/check.h"

namespace sapwood {

PoolShape::PoolShape(const CacheGroup& group, const Options& options)
    : pages_(options.pages), slab_pages_(options.slab_pages > 0 ? options.slab_pages : pages_) {
  SAPWOOD_CHECK(pages_ > 0 && pages_ % slab_pages_ == 0);
  const bool page_first = options.order == PageOrder::kPageFirst;
  int64_t end = 0;
  for (const Plane& plane : group.planes) {
    const int64_t layer_bytes = plane.page_bytes * (page_first ? 1 : slab_pages_);
    planes_.push_back({.page_bytes = plane.page_bytes,
                       .layers = plane.layers,
                       .slab_pages = slab_pages_,
                       .layer_stride = round_up(layer_bytes, options.layer_alignment_bytes)});
    offsets_.push_back(end);
    end += plane.layers * planes_.back().layer_stride;
  }
  slab_bytes_ = round_up(end * (page_first ? slab_pages_ : 1), options.slab_alignment_bytes);
  for (PlaneMemory& plane : planes_) {
    plane.page_stride = page_first ? end : plane.page_bytes;
    plane.slab_stride = slab_bytes_;
  }
}

std::vector<PlaneMemory> PoolShape::planes(std::byte* memory) const {
  std::vector<PlaneMemory> planes = planes_;
  for (size_t index = 0; index < planes.size(); ++index) {
    planes[index].data = memory + offsets_[index];
  }
  return planes;
}

}  // namespace sapwood
