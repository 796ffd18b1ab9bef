// A folder of page files that many processes share, and the accounting that keeps it under a cap.
//
// The file `usage` holds an upper bound on the bytes in use. A writer adds to it before it writes,
// so a crash can only leave it too high. When it reaches the cap, or is unreadable, a sweep counts
// the files and evicts the least recently used. No process keeps any state but its copy of the
// packs' index, which it brings up to date before each use.
#pragma once

#include <optional>

#include "tiers/store/pack_index.h"
#include "tiers/store/settings.h"
#include "tiers/store/shared_files.h"
#include "tiers/store/store.h"

namespace sapwood::store {

struct FolderOptions {
  static FolderOptions read(Settings& settings, std::string path);

  std::string path;
  int64_t max_bytes = 0;
  std::optional<int64_t> min_free_bytes;
  int threads = 0;
  int64_t pack_bytes = 0;  // at most; 0: packs are only read
};

class PageFolder {
 public:
  // Room for some pages. No sweep starts while it lives.
  struct Reservation {
    Descriptor lock;
    size_t pages = 0;
  };

  // Throws a StartupError if the folder cannot be written.
  explicit PageFolder(const FolderOptions& options);

  std::string path_of(const StoreKey& key) const;
  std::string path_of_pack(uint64_t pack) const;
  PackIndex& index() { return index_; }

  // Makes a new file beside the page's place, to be renamed into it, and sets `path` to its name.
  Descriptor create_draft(const StoreKey& key, std::string& path) const;

  // For as many of the leading pages as fit after eviction.
  Result<Reservation> reserve(std::span<const StorePage> pages);

  Status clear();

 private:
  struct Entry;

  Result<Descriptor> lock_usage() const;
  Error failure(std::string_view action) const;
  int64_t capacity(int64_t used_bytes) const;
  std::vector<Entry> list() const;
  int64_t evict(std::vector<Entry> entries, int64_t bytes_to_keep);

  FolderOptions options_;
  std::string root_;
  PackIndex index_;
};

}  // namespace sapwood::store
