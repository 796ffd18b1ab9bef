// Names all that decides a cached page's bytes, other than its prefix: weights, layout and
// settings. It is part of every storage key, so a page of any other model is never even asked for.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/sha256.h"
#include "checkpoint/file.h"
#include "format/cache_layout.h"

namespace sapwood {

// A hash of every byte of some files. Nothing is read until it is wanted, and then in the
// background.
class WeightsDigest {
 public:
  // To be made before the weights are loaded, so that it sees if a file changes after that.
  WeightsDigest(std::vector<std::shared_ptr<const File>> files, int threads);
  ~WeightsDigest();

  // Both are safe to call from many threads. There is no digest if a file has changed or failed.
  void start();
  std::optional<Digest> wait();
  // Makes `wait` return soon, with nothing if the digest is not ready.
  void cancel() { cancelled_ = true; }

 private:
  struct Source {
    std::shared_ptr<const File> file;
    int64_t bytes = 0;
    int64_t modified_nanoseconds = 0;
  };

  Digest hash_file(const Source& source) const;
  std::optional<Digest> hash_files() const;

  std::vector<Source> sources_;
  int threads_;
  std::atomic<bool> cancelled_ = false;
  std::once_flag started_;
  std::shared_future<std::optional<Digest>> digest_;  // last, so that its thread ends first
};

struct Fingerprint {
  // Waits for the weights.
  std::optional<Digest> wait() const;

  std::shared_ptr<WeightsDigest> weights;
  std::string settings;  // all else that changes what the model computes
  CacheLayout layout;
};

// The key of one group's page for a prefix.
Digest storage_key(const Digest& fingerprint, int32_t group, const Digest& prefix_hash);

}  // namespace sapwood
