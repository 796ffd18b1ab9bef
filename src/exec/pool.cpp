#include "exec/pool.h"

#include "layers/arena.h"

namespace sapwood {
namespace {

bool is_page_major(const CacheGroup& group) {
  return group.retention.kind == Retention::Kind::kSnapshot;
}

PoolShape shape_of(const CacheGroup& group, int pages) {
  return {group,
          {.order = is_page_major(group) ? PageOrder::kPageFirst : PageOrder::kLayerFirst,
           .pages = pages + 1,
           .layer_alignment_bytes = Arena::kAlignmentBytes}};
}

}  // namespace

int64_t Pool::bytes(const CacheGroup& group, int pages) {
  return shape_of(group, pages).bytes();
}

Pool::Pool(Backend& backend, const CacheGroup& group, int pages)
    : backend_(backend),
      pages_(pages),
      memory_(backend.allocate(bytes(group, pages))),
      planes_(shape_of(group, pages).planes(memory_.get())) {
  for (int plane = 0; plane < std::ssize(planes_); ++plane) {
    for (int layer = 0; layer < planes_[plane].layers; ++layer) {
      runs_.push_back(view(plane, layer));
    }
  }
  if (is_page_major(group)) {
    runs_.resize(1);
  }
}

void Pool::copy_page(PageId source, PageId target) const {
  SAPWOOD_CHECK(source.valid() && source.value < pages_ && target.valid() && target.value < pages_);
  for (const auto& [data, page_bytes] : runs_) {
    backend_.copy(data + source.value * page_bytes, data + target.value * page_bytes, page_bytes);
  }
}

}  // namespace sapwood
