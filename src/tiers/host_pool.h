// The pages of every cache group in host memory, in one mapping that comes into use slab by slab.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <vector>

#include "format/cache_layout.h"
#include "format/pool_shape.h"
#include "ops/copy_queue.h"
#include "step/plan.h"
#include "tiers/store/store.h"

namespace sapwood {

// One shape for each group. All have the same multiple of the device's pages, and together they
// take at most `budget_bytes`. Empty if that leaves a group without a page.
std::vector<PoolShape> shape_host_pool(const CacheLayout& layout, std::span<const int> device_pages,
                                       int64_t budget_bytes, PageOrder order);
// The budget that gives each group `ratio` times its pages.
int64_t host_bytes_for_ratio(const CacheLayout& layout, std::span<const int> device_pages,
                             double ratio);

class HostPool {
 public:
  // Reserves addresses, and commits nothing. Throws a StartupError. Only a pool that `is_shared`
  // can be mapped by another process, at the price of huge pages.
  HostPool(std::vector<PoolShape> shapes, bool is_shared);
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;

  // Pins all groups at the same pace. After each slab it reports how many pages of each group may
  // be used. If the system refuses one, the pool stays as large as it is.
  void pin(const CopyQueue& queue, const std::stop_token& stop,
           const std::function<void(const std::vector<int>&)>& report);

  std::vector<int> pages() const;
  const SharedMemory& memory() const { return memory_; }
  // The memory stays mapped for as long as this is held, though not pinned.
  std::shared_ptr<void> mapping() const { return mapping_; }
  const std::vector<PlaneMemory>& planes(int group) const { return planes_[group]; }

  // A page's bytes as they are stored, whatever the order of the pool: plane by plane, and layer by
  // layer.
  std::vector<std::span<std::byte>> ranges(int group, PageId page) const;

 private:
  std::vector<PoolShape> shapes_;
  SharedMemory memory_;
  std::shared_ptr<void> mapping_;
  std::vector<std::byte*> starts_;                // by group
  std::vector<std::vector<PlaneMemory>> planes_;  // by group
  std::vector<std::shared_ptr<void>> pins_;
};

}  // namespace sapwood
