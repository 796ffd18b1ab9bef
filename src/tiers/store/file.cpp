#include "tiers/store/file.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "tiers/store/packs.h"
#include "tiers/store/runs.h"

namespace sapwood::store {
namespace {

// A thread takes this much at a time, so small pages share the cost of starting it.
constexpr int64_t kRunBytes = 1 << 20;
constexpr int64_t kRunFiles = 16;

constexpr int64_t kUsualPackBytes = 2 << 20;
constexpr int64_t kMostPackBytes = 1 << 30;

bool has_miss(std::span<const Outcome> outcomes) {
  return std::ranges::find(outcomes, Outcome::kMissed) != outcomes.end();
}

Status move_each(std::span<const OpenPage> pages, bool (*move)(int, Ranges)) {
  Status status = Ok{};
  for (const OpenPage& open : pages) {
    if (move(open.file.number(), open.page->ranges)) {
      *open.outcome = Outcome::kDone;
    } else {
      status = Error{last_error()};
    }
  }
  return status;
}

// Each call tries the packs first, and then files of their own for the pages that are left.
class FileMedium final : public Medium {
 public:
  FileMedium(const FolderOptions& options, std::unique_ptr<FileMover> mover)
      : options_(options), folder_(options), mover_(std::move(mover)) {}

  void find(std::span<const StoreKey> keys, std::span<Outcome> outcomes) override {
    packs_.find(keys, outcomes);
    for_each_run(keys.size(), 4 * kRunFiles, threads_for(outcomes),
                 [&](size_t first, size_t count) {
                   find_run(keys.subspan(first, count), outcomes.subspan(first, count));
                 });
  }

  void read(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    packs_.read(pages, outcomes);
    for_each_run(pages.size(), run_length(pages, kRunBytes, kRunFiles), threads_for(outcomes),
                 [&](size_t first, size_t count) {
                   read_run(pages.subspan(first, count), outcomes.subspan(first, count));
                 });
  }

  void write(std::span<const StorePage> pages, std::span<Outcome> outcomes) override {
    if (backoff_.paused()) {
      return;
    }
    const Result<PageFolder::Reservation> room = folder_.reserve(pages);
    if (!room) {
      trouble_.report(room.error().message);
      backoff_.failed();
      return;
    }
    backoff_.succeeded();
    if (room->pages < pages.size()) {
      complain("write to", "max_size or the free space is too small");
    }
    packs_.write(pages.first(room->pages), outcomes);
    for_each_run(room->pages, run_length(pages, kRunBytes, kRunFiles), threads_for(outcomes),
                 [&](size_t first, size_t count) {
                   write_run(pages.subspan(first, count), outcomes.subspan(first, count));
                 });
  }

  void erase(std::span<const StoreKey> keys) override {
    packs_.erase(keys);
    for (const StoreKey& key : keys) {
      unlink(folder_.path_of(key).c_str());
    }
  }

  Status clear() override { return folder_.clear(); }

 private:
  int threads_for(std::span<const Outcome> outcomes) const {
    return has_miss(outcomes) ? options_.threads : 1;
  }

  void find_run(std::span<const StoreKey> keys, std::span<Outcome> outcomes) const {
    for (size_t index = 0; index < keys.size(); ++index) {
      if (outcomes[index] != Outcome::kMissed) {
        continue;
      }
      const std::string path = folder_.path_of(keys[index]);
      if (struct stat status{}; lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
        note_use(path, status);
        outcomes[index] = Outcome::kDone;
      }
    }
  }

  void read_run(std::span<const StorePage> pages, std::span<Outcome> outcomes) {
    std::vector<OpenPage> opened;
    for (size_t index = 0; index < pages.size(); ++index) {
      if (outcomes[index] != Outcome::kMissed) {
        continue;
      }
      const std::string path = folder_.path_of(pages[index].key);
      Descriptor file = open_to_read(path);
      struct stat status{};
      if (!file || fstat(file.number(), &status) != 0) {
        if (errno != ENOENT) {
          complain("read from", last_error());
        }
      } else if (!S_ISREG(status.st_mode) || status.st_size != pages[index].bytes()) {
        outcomes[index] = Outcome::kDamaged;
      } else {
        note_use(path, status);
        opened.push_back({std::move(file), &pages[index], &outcomes[index]});
      }
    }
    if (const Status moved = opened.empty() ? Ok{} : mover_->read(opened); !moved) {
      complain("read from", moved.error().message);
    }
  }

  // A page appears by a rename, so no reader sees a part of one. Nothing is synced: a page that a
  // power cut has torn fails its check.
  void write_run(std::span<const StorePage> pages, std::span<Outcome> outcomes) {
    std::vector<OpenPage> opened;
    std::vector<std::string> drafts;
    for (size_t index = 0; index < pages.size(); ++index) {
      if (outcomes[index] != Outcome::kMissed) {
        continue;
      }
      std::string draft;
      if (Descriptor file = folder_.create_draft(pages[index].key, draft)) {
        opened.push_back({std::move(file), &pages[index], &outcomes[index]});
        drafts.push_back(std::move(draft));
      } else {
        complain("write to", last_error());
      }
    }
    if (const Status moved = opened.empty() ? Ok{} : mover_->write(opened); !moved) {
      complain("write to", moved.error().message);
    }
    for (size_t index = 0; index < opened.size(); ++index) {
      auto& [file, page, outcome] = opened[index];
      if (*outcome == Outcome::kDone &&
          !(file.close() &&
            rename(drafts[index].c_str(), folder_.path_of(page->key).c_str()) == 0)) {
        complain("write to", last_error());
        *outcome = Outcome::kMissed;
      }
      if (*outcome != Outcome::kDone) {
        unlink(drafts[index].c_str());
      }
    }
  }

  void complain(std::string_view action, std::string_view reason) {
    trouble_.report(sapwood::format("cannot {} {}: {}", action, options_.path, reason));
  }

  FolderOptions options_;
  PageFolder folder_;
  Packs packs_{folder_, options_};
  std::unique_ptr<FileMover> mover_;
  Backoff backoff_;  // of writes
  TroubleLog trouble_;
};

}  // namespace

Status FileMover::read(std::span<const OpenPage> pages) {
  return move_each(pages, read_file);
}

Status FileMover::write(std::span<const OpenPage> pages) {
  return move_each(pages, write_file);
}

std::string read_storage_path(Settings& settings) {
  const std::string configured = settings.text("file_storage_path", "/tmp/hicache");
  const char* const variable = std::getenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR");
  return variable != nullptr && *variable != '\0' ? variable : configured;
}

std::unique_ptr<Medium> make_file_medium(const FolderOptions& options,
                                         std::unique_ptr<FileMover> mover) {
  return std::make_unique<FileMedium>(options, std::move(mover));
}

std::unique_ptr<Medium> open_file(Settings& settings, const SharedMemory&) {
  FolderOptions options = FolderOptions::read(settings, read_storage_path(settings));
  options.pack_bytes = settings.size("pack_size").value_or(kUsualPackBytes);
  if (options.pack_bytes > kMostPackBytes) {
    throw StartupError("pack_size must be at most {}", format_bytes(kMostPackBytes));
  }
  settings.finish();
  return make_file_medium(options, std::make_unique<FileMover>());
}

}  // namespace sapwood::store
