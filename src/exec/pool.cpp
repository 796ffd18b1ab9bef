#include "exec/pool.h"

#include "layers/arena.h"

namespace sapwood {
namespace {

std::vector<std::vector<PlaneView>> lay_out(const CacheGroup& group, int pages, Arena& arena) {
  std::vector<std::vector<PlaneView>> views;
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
}

void Pool::copy_page(PageId source, PageId target) const {
  SAPWOOD_CHECK(source.valid() && source.value < pages_ && target.valid() && target.value < pages_);
  for (const std::vector<PlaneView>& plane : views_) {
    for (const auto& [data, page_bytes] : plane) {
      backend_.copy(data + source.value * page_bytes, data + target.value * page_bytes, page_bytes);
    }
  }
}

}  // namespace sapwood
