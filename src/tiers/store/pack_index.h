// Where each packed page lies. It is a file that writers append to, and that every process follows.
//
// It is only a hint, since a page's seal has the whole key. Damage to it makes pages missing, and
// they are stored again.
#pragma once

#include <sys/types.h>

#include <functional>
#include <mutex>
#include <unordered_map>

#include "tiers/store/store.h"

namespace sapwood::store {

struct PackPlace {
  uint64_t pack = 0;
  uint32_t offset = 0;
  uint32_t bytes = 0;  // 0: the page is in no pack

  explicit operator bool() const { return bytes > 0; }
};

// Safe to use from many threads.
class PackIndex {
 public:
  explicit PackIndex(std::string path) : path_(std::move(path)) {}

  std::vector<PackPlace> find(std::span<const StoreKey> keys);
  // Sets errno if it fails.
  bool record(std::span<const StoreKey> keys, std::span<const PackPlace> places) const;
  // Rewrites the file with only the pages of these packs. No page may be recorded meanwhile.
  void prune(const std::function<bool(uint64_t pack)>& is_kept);

 private:
  void catch_up();

  const std::string path_;
  std::mutex mutex_;      // for the rest
  uint64_t edition_ = 0;  // of the file that has been read
  off_t read_bytes_ = 0;
  std::unordered_map<uint64_t, PackPlace> places_;  // by the hash of the key
};

}  // namespace sapwood::store
