#include "tiers/store/packs.h"

#include <algorithm>
#include <optional>

#include "tiers/store/runs.h"

namespace sapwood::store {
namespace {

// A page that is larger than this part of a pack gains little from one.
constexpr int64_t kLeastPagesThatFit = 8;
// Packs are evicted whole, so each must be a small part of the cap.
constexpr int64_t kLeastPacksThatFit = 256;
constexpr int64_t kRunBytes = 1 << 20;
constexpr int64_t kRunPages = 256;

// The indices of the pages that go into each pack.
std::vector<std::vector<size_t>> fill_packs(std::span<const StorePage> pages, int64_t pack_bytes) {
  std::vector<std::vector<size_t>> packs;
  int64_t room = 0;
  for (size_t index = 0; index < pages.size(); ++index) {
    if (const int64_t bytes = pages[index].bytes(); bytes <= pack_bytes / kLeastPagesThatFit) {
      if (bytes > room) {
        packs.emplace_back();
        room = pack_bytes;
      }
      packs.back().push_back(index);
      room -= bytes;
    }
  }
  std::erase_if(packs, [](const std::vector<size_t>& members) { return members.size() == 1; });
  return packs;
}

struct OpenPack {
  OpenPack() = default;
  OpenPack(const PageFolder& folder, uint64_t pack) : number(pack) {
    const std::string path = folder.path_of_pack(pack);
    file = open_to_read(path);
    if (struct stat status{}; file && fstat(file.number(), &status) == 0) {
      note_use(path, status);
      bytes = status.st_size;
    }
  }

  bool holds(const PackPlace& place) const { return int64_t{place.offset} + place.bytes <= bytes; }

  std::optional<uint64_t> number;
  Descriptor file;
  int64_t bytes = 0;
};

}  // namespace

void Packs::find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) const {
  const std::vector<PackPlace> places = folder_.index().find(keys);
  OpenPack pack;
  for (size_t index = 0; index < keys.size(); ++index) {
    if (const PackPlace& place = places[index]) {
      if (pack.number != place.pack) {
        pack = {folder_, place.pack};
      }
      outcomes[index] = pack.holds(place) ? Outcome::kDone : Outcome::kMissed;
    }
  }
}

void Packs::read(std::span<const StorePage> pages, std::span<Outcome> outcomes) const {
  std::vector<StoreKey> keys(pages.size());
  std::ranges::transform(pages, keys.begin(), &StorePage::key);
  const std::vector<PackPlace> places = folder_.index().find(keys);
  for_each_run(pages.size(), run_length(pages, kRunBytes, kRunPages), options_.threads,
               [&](size_t first, size_t count) {
                 read_run(pages.subspan(first, count), std::span(places).subspan(first, count),
                          outcomes.subspan(first, count));
               });
}

// Neighbours in a pack come in one call.
void Packs::read_run(std::span<const StorePage> pages, std::span<const PackPlace> places,
                     std::span<Outcome> outcomes) const {
  OpenPack pack;
  for (size_t first = 0, end = 0; first < pages.size(); first = std::max(end, first + 1)) {
    const PackPlace& start = places[first];
    if (start && pack.number != start.pack) {
      pack = {folder_, start.pack};
    }
    if (!start || !pack.holds(start)) {
      continue;
    }
    std::vector<std::span<std::byte>> ranges;
    int64_t offset = start.offset;
    for (end = first;
         end < pages.size() && places[end].pack == start.pack && places[end].offset == offset &&
         pack.holds(places[end]) && places[end].bytes == pages[end].bytes();
         offset += places[end++].bytes) {
      ranges.insert(ranges.end(), pages[end].ranges.begin(), pages[end].ranges.end());
    }
    if (end == first) {  // it has another size
      outcomes[first] = Outcome::kDamaged;
    } else if (read_file_at(pack.file.number(), start.offset, ranges)) {
      std::ranges::fill(outcomes.subspan(first, end - first), Outcome::kDone);
    }
  }
}

void Packs::write(std::span<const StorePage> pages, std::span<Outcome> outcomes) const {
  const std::vector<std::vector<size_t>> packs =
      fill_packs(pages, std::min(options_.pack_bytes, options_.max_bytes / kLeastPacksThatFit));
  for_each_run(packs.size(), 1, options_.threads, [&](size_t pack, size_t) {
    if (write_pack(pages, packs[pack])) {
      for (const size_t index : packs[pack]) {
        outcomes[index] = Outcome::kDone;
      }
    }
  });
}

// The index names a pack only once it is whole. One that it never names is evicted like any other.
bool Packs::write_pack(std::span<const StorePage> pages, std::span<const size_t> members) const {
  const uint64_t pack = unique_number();
  std::vector<StoreKey> keys;
  std::vector<PackPlace> places;
  std::vector<std::span<std::byte>> ranges;
  uint32_t offset = 0;
  for (const size_t index : members) {
    keys.push_back(pages[index].key);
    places.push_back({pack, offset, static_cast<uint32_t>(pages[index].bytes())});
    ranges.insert(ranges.end(), pages[index].ranges.begin(), pages[index].ranges.end());
    offset += places.back().bytes;
  }
  const std::string path = folder_.path_of_pack(pack);
  Descriptor file = create_file(path);
  if (!file) {
    return false;
  }
  if (write_file(file.number(), ranges) && file.close() && folder_.index().record(keys, places)) {
    return true;
  }
  unlink(path.c_str());
  return false;
}

void Packs::erase(std::span<const StoreKey> keys) const {
  const std::vector<PackPlace> places = folder_.index().find(keys);
  if (std::ranges::any_of(places, &PackPlace::operator bool)) {
    folder_.index().record(keys, std::vector<PackPlace>(keys.size()));
  }
}

}  // namespace sapwood::store
