#include "tiers/host_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace sapwood {
namespace {

// Larger slabs need fewer copy commands. Smaller ones come into use sooner.
constexpr int64_t kSlabBytes = 256 << 20;
constexpr int kSystemPageBytes = 4096;
// The scheduler keeps a record of each page. Only a toy model has pages small enough to get here.
constexpr double kMaxPages = 1 << 24;

double pool_bytes(const CacheLayout& layout, std::span<const int> pages) {
  double bytes = 0;
  for (size_t group = 0; group < pages.size(); ++group) {
    bytes += static_cast<double>(pages[group] * layout.groups[group].page_bytes());
  }
  return bytes;
}

// No less than what slabs lose to alignment, in a pool of this size. Where a group has several,
// each is at least a quarter of the largest.
int64_t padding_bytes(const CacheLayout& layout, int64_t bytes) {
  return (4 * bytes / kSlabBytes + std::ssize(layout.groups)) * kSystemPageBytes;
}

[[noreturn]] void refuse(int64_t bytes) {
  throw StartupError("cannot reserve {} for the host cache: {}", format_bytes(bytes),
                     std::strerror(errno));
}

SharedMemory map_memory(int64_t bytes, bool is_shared) {
  const int descriptor = is_shared ? memfd_create("sapwood host cache", MFD_CLOEXEC) : -1;
  if (is_shared && (descriptor < 0 || ftruncate(descriptor, bytes) != 0)) {
    refuse(bytes);
  }
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
           is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, descriptor, 0);
  if (data == MAP_FAILED) {
    refuse(bytes);
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  return {descriptor, {static_cast<std::byte*>(data), static_cast<size_t>(bytes)}};
}

}  // namespace

std::vector<PoolShape> shape_host_pool(const CacheLayout& layout, std::span<const int> device_pages,
                                       int64_t budget_bytes, PageOrder order) {
  const double ratio = static_cast<double>(budget_bytes - padding_bytes(layout, budget_bytes)) /
                       pool_bytes(layout, device_pages);
  std::vector<PoolShape> shapes;
  for (const CacheGroup& group : layout.groups) {
    const auto pages = static_cast<int>(std::min(ratio * device_pages[shapes.size()], kMaxPages));
    if (pages <= 0) {
      return {};
    }
    const int64_t most_slab_pages = std::max<int64_t>(kSlabBytes / group.page_bytes(), 1);
    const int slab_pages = pages / ceil_div(pages, most_slab_pages);
    shapes.emplace_back(group, PoolShape::Options{.order = order,
                                                  .pages = pages - pages % slab_pages,
                                                  .slab_pages = slab_pages,
                                                  .slab_alignment_bytes = kSystemPageBytes});
  }
  return shapes;
}

int64_t host_bytes_for_ratio(const CacheLayout& layout, std::span<const int> device_pages,
                             double ratio) {
  const auto bytes = static_cast<int64_t>(std::ceil(ratio * pool_bytes(layout, device_pages)));
  return bytes + padding_bytes(layout, bytes + kSlabBytes);
}

HostPool::HostPool(std::vector<PoolShape> shapes, bool is_shared) : shapes_(std::move(shapes)) {
  int64_t bytes = 0;
  for (const PoolShape& shape : shapes_) {
    bytes += shape.bytes();
  }
  memory_ = map_memory(bytes, is_shared);
  mapping_ = {memory_.bytes.data(), [memory = memory_](void* data) {
                munmap(data, memory.bytes.size());
                if (memory.descriptor >= 0) {
                  close(memory.descriptor);
                }
              }};
  std::byte* start = memory_.bytes.data();
  for (const PoolShape& shape : shapes_) {
    starts_.push_back(start);
    planes_.push_back(shape.planes(start));
    start += shape.bytes();
  }
}

void HostPool::pin(const CopyQueue& queue, const std::stop_token& stop,
                   const std::function<void(const std::vector<int>&)>& report) {
  std::vector<int> usable(shapes_.size());
  const auto share = [&](size_t group) { return 1.0 * usable[group] / shapes_[group].pages(); };
  while (usable != pages() && !stop.stop_requested()) {
    size_t group = 0;
    for (size_t other = 1; other < shapes_.size(); ++other) {
      group = share(other) < share(group) ? other : group;
    }
    const PoolShape& shape = shapes_[group];
    std::byte* slab = starts_[group] + usable[group] / shape.slab_pages() * shape.slab_bytes();
    try {
      pins_.push_back(queue.pin({slab, static_cast<size_t>(shape.slab_bytes())}));
    } catch (const StartupError& error) {
      log_warning("the host cache stays at {:.0f}% of its size: {}", 100 * share(group),
                  error.what());
      return;
    }
    usable[group] += shape.slab_pages();
    if (std::ranges::find(usable, 0) == usable.end()) {  // a hit needs pages of every group
      report(usable);
    }
  }
}

std::vector<int> HostPool::pages() const {
  std::vector<int> pages(shapes_.size());
  std::ranges::transform(shapes_, pages.begin(), &PoolShape::pages);
  return pages;
}

std::vector<std::span<std::byte>> HostPool::ranges(int group, PageId page) const {
  SAPWOOD_CHECK(page.valid() && page.value < shapes_[group].pages());
  std::vector<std::span<std::byte>> ranges;
  for (const PlaneMemory& plane : planes_[group]) {
    for (int layer = 0; layer < plane.layers; ++layer) {
      std::byte* data = plane.at(layer, page.value);
      if (ranges.empty() || ranges.back().data() + ranges.back().size() != data) {
        ranges.emplace_back(data, 0);
      }
      ranges.back() = {ranges.back().data(), ranges.back().size() + plane.page_bytes};
    }
  }
  return ranges;
}

}  // namespace sapwood
