// Where the ranks' caches lie in the pages of the undivided model. The host keeps pages in that
// form, so stores and peers never learn how a server is divided.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "format/cache_layout.h"
#include "ops/device_cache.h"

namespace sapwood {

struct PageMap {
  // Of one layer's page. A rank's page is its runs, end to end.
  struct Run {
    int64_t offset = 0;  // in the undivided page
    int64_t bytes = 0;
    bool is_repeated = false;  // an earlier rank has the same bytes
  };

  // Its group has the same number on every rank.
  struct Layer {
    int plane = 0;
    int layer = 0;
    std::vector<Run> runs;
  };

  CacheLayout layout;                     // the one that a single rank would have
  std::vector<std::vector<Layer>> ranks;  // each in the order of DeviceCache::layers
};

// The caches come stage by stage.
PageMap map_pages(std::span<const DeviceCache> caches);

}  // namespace sapwood
