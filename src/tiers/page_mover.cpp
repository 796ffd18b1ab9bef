#include "tiers/page_mover.h"

#include <utility>

#include "ops/backend.h"

namespace sapwood {
namespace {

// Some bytes of each page of one layer, as a plane of their own.
PlaneMemory narrow(PlaneMemory plane, int layer, int64_t offset, int64_t bytes) {
  plane.data = plane.at(layer, 0) + offset;
  plane.page_bytes = bytes;
  plane.layers = 1;
  return plane;
}

bool is_next_layer(const PlaneMemory& first, const PlaneMemory& next) {
  return next.data == first.at(first.layers, 0) && next.page_bytes == first.page_bytes &&
         next.layer_stride == first.layer_stride && next.page_stride == first.page_stride;
}

int count_layers(const DeviceCache& cache) {
  int layers = 0;
  for (const std::vector<PlaneMemory>& group : cache.planes) {
    for (const PlaneMemory& plane : group) {
      layers += plane.layers;
    }
  }
  return layers;
}

}  // namespace

PageMover::PageMover(const std::vector<DeviceCache>& caches, const HostPool& host,
                     const Methods& methods, std::function<void(TransferResult)> on_done)
    : groups_(static_cast<int>(caches.front().planes.size())), on_done_(std::move(on_done)) {
  const PageMap map = map_pages(caches);
  for (size_t rank = 0; rank < caches.size(); ++rank) {
    add_rank(caches[rank], map.ranks[rank], host, methods);
  }
}

void PageMover::add_rank(const DeviceCache& cache, const std::vector<PageMap::Layer>& places,
                         const HostPool& host, const Methods& methods) {
  // Copies go by the list of layers, so one that it lacked would be left behind.
  SAPWOOD_CHECK(count_layers(cache) == std::ssize(cache.layers));
  Rank& rank = ranks_.emplace_back();
  rank.arrivals = cache.arrivals;
  rank.is_remote = cache.backend == nullptr;
  const auto make_queue = [&](CopyMethod method, CopyWay way) {
    return rank.is_remote ? cache.open_remote_queue(method, way)
                          : cache.backend->make_copy_queue(method);
  };
  rank.backups = make_queue(methods.backup, CopyWay::kToHost);
  rank.restores = make_queue(methods.restore, CopyWay::kToDevice);
  for (size_t index = 0; index < places.size(); ++index) {
    const DeviceCache::Layer& own = cache.layers[index];
    const PageMap::Layer& place = places[index];
    Layer& layer = rank.layers.emplace_back();
    layer.restored = rank.restores->make_mark();
    int64_t own_offset = 0;
    for (const auto& [offset, bytes, is_repeated] : place.runs) {
      layer.strips.push_back(
          {own.group, narrow(cache.planes[own.group][own.plane], own.layer, own_offset, bytes),
           narrow(host.planes(own.group)[place.plane], place.layer, offset, bytes)});
      own_offset += bytes;
      if (!is_repeated) {
        join(layer.strips.back(), rank.backed_up);
      }
    }
  }
}

void PageMover::join(const Strip& next, std::vector<Strip>& strips) {
  for (auto& [group, device, host] : strips) {
    if (group == next.group && is_next_layer(device, next.device) &&
        is_next_layer(host, next.host)) {
      host.layers = ++device.layers;
      return;
    }
  }
  strips.push_back(next);
}

void PageMover::back_up(const Transfer& backup) {
  std::vector<std::vector<PagePair>> pairs(groups_);
  for (const TransferPage& page : backup.pages) {
    pairs[page.group].push_back({page.device.value, page.host.value});
  }
  Marks& marks = backup_marks_[backup.id] = {};
  for (const Rank& rank : ranks_) {
    for (const auto& [group, device, host] : rank.backed_up) {
      rank.backups->copy({device, host, 0, device.layers, pairs[group]});
    }
    marks.emplace_back(rank.backups->make_mark())->place();
  }
  waiter_.post([this, marks, id = backup.id, pages = backup.pages.size()] {
    for (const std::shared_ptr<CopyMark>& mark : marks) {
      mark->wait();
    }
    on_done_({id, std::vector<bool>(pages, true)});
  });
}

// Any rank may restore what another has backed up. Holding steps for a remote rank waits for it.
void PageMover::hold_back(const Marks& backup) const {
  for (size_t writer = 0; writer < ranks_.size(); ++writer) {
    backup[writer]->hold_steps();
    if (!ranks_[writer].is_remote) {
      for (const Rank& reader : ranks_) {
        reader.restores->await(*backup[writer]);
      }
    }
  }
}

void PageMover::prepare(const StepPlan& plan) {
  if (plan.after_backup.valid()) {
    hold_back(backup_marks_.at(plan.after_backup));
  }
  if (plan.restores.empty()) {
    return;
  }
  std::vector<std::vector<PagePair>> pairs(groups_);
  for (const auto& [group, source, target] : plan.restores) {
    pairs[group].push_back({source.value, target.value});
  }
  for (const Rank& rank : ranks_) {
    for (int index = 0; index < std::ssize(rank.layers); ++index) {
      const auto& [strips, restored] = rank.layers[index];
      if (const std::vector<PagePair>& pages = pairs[strips.front().group]; !pages.empty()) {
        for (const Strip& strip : strips) {
          rank.restores->copy({strip.host, strip.device, 0, 1, pages});
        }
        restored->place();
        rank.arrivals->expect(index, *restored);
      }
    }
  }
}

}  // namespace sapwood
