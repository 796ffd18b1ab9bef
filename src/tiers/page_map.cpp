#include "tiers/page_map.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "base/check.h"

namespace sapwood {
namespace {

using Runs = std::vector<PageMap::Run>;

// Appends where the bytes from `begin` to `end` of a page lie, if that page consists of `runs`.
void append_part(const Runs& runs, int64_t begin, int64_t end, Runs& part) {
  int64_t start = 0;
  for (const PageMap::Run& run : runs) {
    const int64_t first = std::max(begin, start);
    if (const int64_t bytes = std::min(end, start + run.bytes) - first; bytes > 0) {
      const int64_t offset = run.offset + first - start;
      if (part.empty() || part.back().offset + part.back().bytes != offset) {
        part.push_back({.offset = offset});
      }
      part.back().bytes += bytes;
    }
    start += run.bytes;
  }
}

Runs cut_page(int64_t bytes, const PageCuts& cuts) {
  Runs runs = {{.bytes = bytes}};
  for (const auto& [peer, rounds, sections, is_stripe] : cuts) {
    // A section's size is a whole number of bytes, though a unit's may not be.
    const int64_t units = int64_t{rounds} * std::reduce(sections.begin(), sections.end());
    Runs part;
    int64_t start = 0;
    for (size_t index = 0; index < rounds * sections.size(); ++index) {
      const int64_t scaled_bytes = bytes * sections[index % sections.size()];
      SAPWOOD_CHECK(scaled_bytes % (units * peer.peers) == 0);
      const int64_t own_bytes = scaled_bytes / units / peer.peers;
      append_part(runs, start + peer.index * own_bytes, start + (peer.index + 1) * own_bytes, part);
      start += peer.peers * own_bytes;
    }
    runs = std::move(part);
    bytes /= peer.peers;
  }
  return runs;
}

// Adds a rank's layer to the layout, as the builder of a single rank would have.
PageMap::Layer add_layer(const DeviceCache& cache, const DeviceCache::Layer& layer,
                         CacheLayout& layout) {
  Plane whole = cache.layout.groups[layer.group].planes[layer.plane];
  whole.layers = 0;
  for (const PageCut& cut : layer.cuts) {
    whole.page_bytes *= cut.peer.peers;
  }
  std::vector<Plane>& planes = layout.groups[layer.group].planes;
  auto found = std::ranges::find_if(planes, [&](const Plane& known) {
    return known.name == whole.name && known.format == whole.format &&
           known.page_bytes == whole.page_bytes;
  });
  if (found == planes.end()) {
    found = planes.insert(found, whole);
  }
  return {static_cast<int>(found - planes.begin()), found->layers++,
          cut_page(whole.page_bytes, layer.cuts)};
}

// Also checks that the ranks have every byte between them.
void mark_repeats(std::span<const DeviceCache> caches, PageMap& map) {
  std::set<std::tuple<int, int, int, int64_t>> seen;
  std::vector<int64_t> bytes(map.layout.groups.size());
  for (size_t rank = 0; rank < caches.size(); ++rank) {
    for (size_t index = 0; index < map.ranks[rank].size(); ++index) {
      const int group = caches[rank].layers[index].group;
      auto& [plane, layer, runs] = map.ranks[rank][index];
      for (PageMap::Run& run : runs) {
        run.is_repeated = !seen.emplace(group, plane, layer, run.offset).second;
        bytes[group] += run.is_repeated ? 0 : run.bytes;
      }
    }
  }
  SAPWOOD_CHECK(std::ranges::equal(bytes, map.layout.groups, {}, {}, &CacheGroup::page_bytes));
}

}  // namespace

PageMap map_pages(std::span<const DeviceCache> caches) {
  PageMap map{.layout = caches.back().layout};
  for (CacheGroup& group : map.layout.groups) {
    group.planes.clear();
  }
  CacheLayout earlier_stages = map.layout;
  int stage = 0;
  for (const DeviceCache& cache : caches) {
    if (std::exchange(stage, cache.stage) != cache.stage) {
      earlier_stages = map.layout;
    }
    map.layout = earlier_stages;
    std::vector<PageMap::Layer>& layers = map.ranks.emplace_back();
    for (const DeviceCache::Layer& layer : cache.layers) {
      layers.push_back(add_layer(cache, layer, map.layout));
    }
  }
  mark_repeats(caches, map);
  return map;
}

}  // namespace sapwood
