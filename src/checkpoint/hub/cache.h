// One model's part of the Hugging Face cache, which other programs read and write too:
//
//   models--OWNER--NAME/blobs/ETAG              a file's content, whole and verified
//   models--OWNER--NAME/blobs/ETAG.incomplete   the start of it, while it downloads
//   models--OWNER--NAME/snapshots/COMMIT/FILE   a relative link to a blob
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag last named
//   .locks/models--OWNER--NAME/ETAG.lock        locked by whoever writes the blob
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub/repository.h"

namespace sapwood::hub {

class ModelCache {
 public:
  ModelCache(const std::filesystem::path& cache_folder, std::string id);

  std::filesystem::path blobs() const { return folder_ / "blobs"; }
  std::filesystem::path blob(const RemoteFile& file) const { return blobs() / file.etag; }
  std::filesystem::path partial_blob(const RemoteFile& file) const;
  std::filesystem::path lock(const RemoteFile& file) const;
  std::filesystem::path snapshot(const std::string& commit) const;

  // The snapshot that `revision` last named, which may lack files.
  std::optional<std::filesystem::path> find_snapshot(const std::string& revision) const;

  void create_folders() const;
  void link_into_snapshot(const RemoteFile& file) const;
  void record_revision(const std::string& revision, const std::string& commit) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace sapwood::hub
