#include "checkpoint/hub/cache.h"

#include <random>

#include "base/text_file.h"
#include "checkpoint/file.h"

namespace sapwood::hub {
namespace {

namespace fs = std::filesystem;

// Has `create` make the entry under another name, so that readers never see it half made.
void replace_atomically(const fs::path& path, const auto& create) {
  create_directories(path.parent_path());
  const fs::path draft = format("{}.{:08x}.tmp", path.string(), std::random_device()());
  try {
    create(draft);
    rename(draft, path);
  } catch (const std::exception&) {
    std::error_code ignored;
    remove(draft, ignored);
    throw;
  }
}

}  // namespace

ModelCache::ModelCache(const fs::path& cache_folder, std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) {
    id.replace(slash, 1, "--");
  }
  folder_ = cache_folder / ("models--" + id);
  locks_ = cache_folder / ".locks" / folder_.filename();
}

fs::path ModelCache::partial_blob(const RemoteFile& file) const {
  return blobs() / (file.etag + ".incomplete");
}

fs::path ModelCache::lock(const RemoteFile& file) const {
  return locks_ / (file.etag + ".lock");
}

fs::path ModelCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::optional<fs::path> ModelCache::find_snapshot(const std::string& revision) const {
  const fs::path reference = folder_ / "refs" / revision;
  std::string commit = is_regular_file(reference) ? read_text_file(reference) : revision;
  std::erase(commit, '\n');
  if (!is_commit(commit) || !is_directory(snapshot(commit))) {
    return std::nullopt;
  }
  return snapshot(commit);
}

void ModelCache::create_folders() const {
  create_directories(blobs());
  create_directories(locks_);
}

void ModelCache::link_into_snapshot(const RemoteFile& file) const {
  const fs::path link = snapshot(file.commit) / file.name;
  replace_atomically(link, [&](const fs::path& draft) {
    std::error_code no_links;
    create_symlink(blob(file).lexically_relative(link.parent_path()), draft, no_links);
    if (no_links) {  // as on exFAT and many network shares
      copy_file(blob(file), draft);
    }
  });
}

void ModelCache::record_revision(const std::string& revision, const std::string& commit) const {
  if (find_snapshot(revision) == snapshot(commit)) {
    return;  // a cache that is up to date may be read-only
  }
  replace_atomically(folder_ / "refs" / revision, [&](const fs::path& draft) {
    File(draft, File::Mode::kAppend).append(commit);
  });
}

}  // namespace sapwood::hub
