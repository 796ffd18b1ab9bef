// The storage tier's view of every back end: pages under keys, moved in batches straight into and
// out of host memory. docs/stores.md has the settings and the stored format.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace sapwood {

// Must cover everything that decides a page's bytes: a store looks at nothing else.
using StoreKey = std::array<uint8_t, 32>;

// A page's bytes are its ranges in order, however they are cut.
struct StorePage {
  StoreKey key{};
  std::vector<std::span<std::byte>> ranges;

  int64_t bytes() const {
    int64_t sum = 0;
    for (const std::span<std::byte> range : ranges) {
      sum += static_cast<int64_t>(range.size());
    }
    return sum;
  }
};

// Calls block, may come from several threads at once, and never throw. Each gives one answer for
// each page, and any trouble makes that answer false. Once a call has returned, nothing touches its
// ranges.
class Store {
 public:
  virtual ~Store() = default;

  // A hint: the page may be gone or damaged by the time that it is read.
  virtual std::vector<bool> exists(std::span<const StoreKey> keys) = 0;
  // True where the page is in place and its key, size and checksum are right. Elsewhere the ranges
  // hold any bits. A damaged page is removed, so that it can be stored again.
  virtual std::vector<bool> get(std::span<const StorePage> pages) = 0;
  // True where the store now holds the page. It skips the pages that it held already.
  virtual std::vector<bool> set(std::span<const StorePage> pages) = 0;
  // Removes the pages of every model and server that share the store, and nothing else.
  virtual Status clear() = 0;
};

// A MAP_SHARED mapping of all of `descriptor`, such as a memfd. It must outlive the store.
struct SharedMemory {
  int descriptor = -1;
  std::span<std::byte> bytes;
};

// For --hicache-storage-backend.
std::vector<std::string> store_backends();
// Whether its client is another process, which must be able to map the host pool.
bool store_shares_host_pool(std::string_view backend);

// `settings` is the extra config without the tier's own keys: an object, or null. An unknown back
// end or setting, and a store that cannot be reached, are errors that name the culprit.
// A back end that lives in another process moves ranges inside `host_pool` without a copy, and
// copies all others.
Result<std::unique_ptr<Store>> open_store(std::string_view backend, const Json& settings,
                                          const SharedMemory& host_pool = {});

}  // namespace sapwood
