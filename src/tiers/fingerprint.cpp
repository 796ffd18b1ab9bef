#include "tiers/fingerprint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace sapwood {
namespace {

// Small enough to be hashed while it is still in the core's cache.
constexpr int64_t kBlockBytes = 512 << 10;

std::string describe(const CacheLayout& layout) {
  std::string text = format("page {} lookahead {}\n", layout.page_tokens, layout.lookahead);
  for (const auto& [retention, planes] : layout.groups) {
    text += format("group {} {}\n", static_cast<int>(retention.kind), retention.tokens);
    for (const Plane& plane : planes) {
      text += format("plane {}: {}: {} x {}\n", plane.name, plane.format, plane.layers,
                     plane.page_bytes);
    }
  }
  return text;
}

}  // namespace

WeightsDigest::WeightsDigest(std::vector<std::shared_ptr<const File>> files, int threads)
    : threads_(threads) {
  for (std::shared_ptr<const File>& file : files) {
    Source source{.bytes = file->bytes(), .modified_nanoseconds = file->modified_nanoseconds()};
    source.file = std::move(file);
    sources_.push_back(std::move(source));
  }
}

WeightsDigest::~WeightsDigest() {
  cancel();
}

void WeightsDigest::start() {
  std::call_once(started_, [this] {
    digest_ = std::async(std::launch::async, [this] { return hash_files(); });
  });
}

std::optional<Digest> WeightsDigest::wait() {
  start();
  return std::shared_future(digest_).get();
}

// Each thread takes one run of blocks, so that the system reads ahead for it.
Digest WeightsDigest::hash_file(const Source& source) const {
  std::vector<XXH128_hash_t> hashes(ceil_div(source.bytes, kBlockBytes));
  const auto hash_blocks = [&](int64_t first, int64_t end) {
    std::vector<std::byte> buffer(kBlockBytes);
    for (int64_t index = first; index < end && !cancelled_; ++index) {
      const int64_t offset = index * kBlockBytes;
      const std::span block(buffer.data(), std::min(kBlockBytes, source.bytes - offset));
      source.file->read(offset, block);
      hashes[index] = XXH3_128bits(block.data(), block.size());
    }
  };
  std::vector<std::future<void>> runs(threads_);
  for (int run = 0; run < threads_; ++run) {
    runs[run] = std::async(std::launch::async, hash_blocks, std::ssize(hashes) * run / threads_,
                           std::ssize(hashes) * (run + 1) / threads_);
  }
  for (std::future<void>& run : runs) {
    run.get();
  }
  if (source.file->modified_nanoseconds() != source.modified_nanoseconds) {
    throw StartupError("{} has changed since it was loaded", source.file->path().string());
  }
  return sha256({std::as_bytes(std::span(hashes))});
}

std::optional<Digest> WeightsDigest::hash_files() const {
  const auto began = std::chrono::steady_clock::now();
  std::vector<Digest> digests;
  int64_t bytes = 0;
  try {
    for (const Source& source : sources_) {
      digests.push_back(hash_file(source));
      bytes += source.bytes;
    }
  } catch (const StartupError& error) {
    log_error("the cache's store cannot be used: {}", error.what());
    return std::nullopt;
  }
  if (cancelled_) {
    return std::nullopt;
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  log_info("fingerprinted {} of weights in {:.2f} s", format_bytes(bytes), took.count());
  return sha256({std::as_bytes(std::span(digests))});
}

std::optional<Digest> Fingerprint::wait() const {
  const std::optional<Digest> of_weights = weights->wait();
  if (!of_weights) {
    return std::nullopt;
  }
  const Digest parts[] = {*of_weights, sha256(describe(layout)), sha256(settings)};
  return sha256({std::as_bytes(std::span(parts))});
}

Digest storage_key(const Digest& fingerprint, int32_t group, const Digest& prefix_hash) {
  return sha256({std::as_bytes(std::span(fingerprint)), std::as_bytes(std::span(&group, 1)),
                 std::as_bytes(std::span(prefix_hash))});
}

}  // namespace sapwood
