#include "exec/pool.h"

#include "layers/arena.h"

namespace sapwood {
namespace {

using Views = std::vector<std::vector<PlaneView>>;

bool is_page_major(const CacheGroup& group) {
  return group.retention.kind == Retention::Kind::kSnapshot;
}

Views lay_out_pages(const CacheGroup& group, int pages, Arena& arena) {
  int64_t stride_bytes = 0;
  for (const Plane& plane : group.planes) {
    stride_bytes += plane.layers * round_up(plane.page_bytes, Arena::kAlignmentBytes);
  }
  Arena first_page(arena.allocate<std::byte>((pages + 1) * stride_bytes), stride_bytes);
  Views views;
  for (const Plane& plane : group.planes) {
    for (PlaneView& layer : views.emplace_back(plane.layers)) {
      layer = {first_page.allocate<std::byte>(plane.page_bytes), stride_bytes};
    }
  }
  return views;
}

Views lay_out(const CacheGroup& group, int pages, Arena& arena) {
  if (is_page_major(group)) {
    return lay_out_pages(group, pages, arena);
  }
  Views views;
  for (const Plane& plane : group.planes) {
    for (PlaneView& layer : views.emplace_back(plane.layers)) {
      layer = {arena.allocate<std::byte>((pages + 1) * plane.page_bytes), plane.page_bytes};
    }
  }
  return views;
}

}  // namespace

int64_t Pool::bytes(const CacheGroup& group, int pages) {
  Arena measure;
  lay_out(group, pages, measure);
  return measure.used_bytes();
}

Pool::Pool(Backend& backend, const CacheGroup& group, int pages)
    : backend_(backend), pages_(pages), memory_(backend.allocate(bytes(group, pages))) {
  Arena arena(memory_.get(), bytes(group, pages));
  views_ = lay_out(group, pages, arena);
  for (const std::vector<PlaneView>& plane : views_) {
    runs_.insert(runs_.end(), plane.begin(), plane.end());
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
