// Small pages of a folder, many to a file, because a file costs more than such a page's bytes. A
// pack is stored pages end to end. It is written once, and evicted whole.
#pragma once

#include "tiers/store/medium.h"
#include "tiers/store/page_folder.h"

namespace sapwood::store {

// As a Medium, but that it leaves as kMissed all pages that are not for it.
class Packs {
 public:
  Packs(PageFolder& folder, const FolderOptions& options) : folder_(folder), options_(options) {}

  void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) const;
  void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) const;
  // The pages must have a reservation.
  void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) const;
  void erase(std::span<const StoreKey> keys) const;

 private:
  void read_run(std::span<const StorePage> pages, std::span<const PackPlace> places,
                std::span<Outcome> outcomes) const;
  bool write_pack(std::span<const StorePage> pages, std::span<const size_t> members) const;

  PageFolder& folder_;
  const FolderOptions& options_;
};

}  // namespace sapwood::store
