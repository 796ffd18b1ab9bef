// The back end that keeps a file for each page, or a pack of them. `file`, `hf3fs` and `nixl` are
// all this one, and differ in what moves the bytes.
#pragma once

#include "tiers/store/medium.h"
#include "tiers/store/page_folder.h"

namespace sapwood::store {

struct OpenPage {
  Descriptor file;
  const StorePage* page = nullptr;
  Outcome* outcome = nullptr;
};

// Moves whole files, a few at a time, and marks those that it moved as kDone. The error is that of
// any one that it did not. Several threads call it at once.
class FileMover {
 public:
  virtual ~FileMover() = default;

  virtual Status read(std::span<const OpenPage> pages);
  virtual Status write(std::span<const OpenPage> pages);
};

// SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, else file_storage_path, else /tmp/hicache.
std::string read_storage_path(Settings& settings);

std::unique_ptr<Medium> make_file_medium(const FolderOptions& options,
                                         std::unique_ptr<FileMover> mover);

}  // namespace sapwood::store
