#include "tiers/store/pack_index.h"

#include <fcntl.h>
#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstdio>
#include <optional>

#include "tiers/store/shared_files.h"

namespace sapwood::store {
namespace {

constexpr size_t kRecordsAtOnce = 1 << 15;

// Both are stored as they lie in memory, which is little-endian.
struct Head {
  std::array<char, 8> magic = {'S', 'A', 'P', 'W', 'P', 'A', 'C', 'K'};
  uint32_t version = 1;
  uint32_t record_bytes = 32;
  uint64_t edition = 0;  // tells a file from the one that it has replaced
  uint64_t check = 0;
};

struct Record {
  uint64_t key_hash = 0;
  PackPlace place;
  uint64_t check = 0;
};

static_assert(sizeof(Head) == 32 && sizeof(Record) == 32);

template <class Entry>
uint64_t check_of(const Entry& entry) {
  return XXH3_64bits(&entry, offsetof(Entry, check));
}

template <class Entry>
Entry checked(Entry entry) {
  entry.check = check_of(entry);
  return entry;
}

uint64_t hash_of(const StoreKey& key) {
  return XXH3_64bits(key.data(), key.size());
}

std::optional<uint64_t> read_edition(const Descriptor& file) {
  Head head;
  const bool is_sound = pread(file.number(), &head, sizeof head, 0) == sizeof head &&
                        head.check == checked(Head{.edition = head.edition}).check;
  return is_sound ? std::optional(head.edition) : std::nullopt;
}

bool begin_edition(const Descriptor& file) {
  const Head head = checked(Head{.edition = unique_number()});
  return ftruncate(file.number(), 0) == 0 &&
         pwrite(file.number(), &head, sizeof head, 0) == sizeof head;
}

// Where the whole records end. A writer that died may have left a part of one.
off_t whole_bytes(const Descriptor& file) {
  struct stat status{};
  return fstat(file.number(), &status) == 0 ? status.st_size - status.st_size % sizeof(Record) : 0;
}

bool append(const Descriptor& file, std::span<Record> records) {
  const std::span<std::byte> bytes = std::as_writable_bytes(records);
  const off_t end = whole_bytes(file);
  return end > 0 && write_file_at(file.number(), end, {&bytes, 1});
}

}  // namespace

std::vector<PackPlace> PackIndex::find(std::span<const StoreKey> keys) {
  const std::scoped_lock lock(mutex_);
  catch_up();
  std::vector<PackPlace> places(keys.size());
  std::ranges::transform(keys, places.begin(), [this](const StoreKey& key) {
    const auto found = places_.find(hash_of(key));
    return found != places_.end() ? found->second : PackPlace();
  });
  return places;
}

bool PackIndex::record(std::span<const StoreKey> keys, std::span<const PackPlace> places) const {
  std::vector<Record> records(keys.size());
  std::ranges::transform(keys, places, records.begin(), [](const StoreKey& key, PackPlace place) {
    return checked(Record{hash_of(key), place});
  });
  Descriptor file = open_to_update(path_);
  return file && set_lock(file, 0, F_WRLCK) && (read_edition(file) || begin_edition(file)) &&
         append(file, records) && file.close();
}

void PackIndex::prune(const std::function<bool(uint64_t pack)>& is_kept) {
  std::vector<Record> records;
  std::unique_lock lock(mutex_);
  catch_up();
  for (const auto& [key_hash, place] : places_) {
    if (is_kept(place.pack)) {
      records.push_back(checked(Record{key_hash, place}));
    }
  }
  lock.unlock();
  const std::string draft = path_ + ".draft";
  if (records.empty()) {
    unlink(path_.c_str());
  } else if (Descriptor file = open_to_update(draft);
             file && begin_edition(file) && append(file, records) && file.close()) {
    rename(draft.c_str(), path_.c_str());
  }
  unlink(draft.c_str());
}

// The mutex must be held.
void PackIndex::catch_up() {
  const Descriptor file = open_to_read(path_);
  const std::optional<uint64_t> edition = read_edition(file);
  const off_t end = edition ? whole_bytes(file) : 0;
  if (edition != edition_ || end < read_bytes_ || read_bytes_ == 0) {
    places_ = {};
    edition_ = edition.value_or(0);
    read_bytes_ = sizeof(Head);
  }
  while (read_bytes_ < end) {
    std::vector<Record> records(std::min((end - read_bytes_) / sizeof(Record), kRecordsAtOnce));
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(records));
    if (!read_file_at(file.number(), read_bytes_, {&bytes, 1})) {
      return;
    }
    read_bytes_ += std::ssize(bytes);
    for (const Record& record : records) {
      if (record.check == check_of(record)) {
        places_[record.key_hash] = record.place;
      }
    }
  }
}

}  // namespace sapwood::store
