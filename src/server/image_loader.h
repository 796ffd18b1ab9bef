// Fetches, decodes and resizes the images of requests on threads of its own, so that neither a
// large image nor a slow host holds up the engine or an HTTP thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <semaphore>
#include <string>
#include <vector>

#include "media/processor.h"
#include "media/source.h"
#include "server/http/message.h"
#include "server/server.h"
#include "tiers/work_queue.h"

namespace sapwood {

struct ImageSource {
  std::string url;
  std::string param;  // the field that named it
};

using SharedImage = std::shared_ptr<const media::ProcessedImage>;

// Throws a StartupError that names the flag at fault.
media::SourceRules read_source_rules(const MediaOptions& options);

// The images of one request. The work on them is dropped once nobody holds this.
class PendingImages : public std::enable_shared_from_this<PendingImages> {
 public:
  explicit PendingImages(size_t count) : images_(count), missing_(count) {}

  // Null if the outcome is known. Otherwise `wake` is called once it is, if the result still lives.
  std::unique_ptr<BodySource> watch(const Wake& wake);
  // Waits for it. One failure settles it.
  Result<std::vector<SharedImage>> outcome();

  bool is_settled();
  void deliver(size_t index, Result<SharedImage> image);

 private:
  class Watch;

  std::mutex mutex_;
  std::condition_variable settled_;
  std::vector<SharedImage> images_;
  size_t missing_;
  size_t bytes_ = 0;
  std::optional<Error> error_;
  Wake wake_;
};

class ImageLoader {
 public:
  ImageLoader(const MediaOptions& options, std::shared_ptr<const media::ImageProcessor> processor);
  ~ImageLoader() { is_closing_ = true; }

  Result<std::shared_ptr<PendingImages>> start(std::vector<ImageSource> sources);

 private:
  struct Known {
    Digest file_hash;
    SharedImage image;
  };

  Result<SharedImage> load(const std::string& url, const std::function<bool()>& is_wanted);
  Result<media::ProcessedImage> process(std::string_view file);
  SharedImage recall(const Digest& file_hash);
  void remember(Known known);

  const media::SourceRules rules_;
  const std::shared_ptr<const media::ImageProcessor> processor_;
  std::atomic<bool> is_closing_ = false;
  std::atomic<size_t> queued_ = 0;
  std::counting_semaphore<> decoders_;  // bounds the cores and the memory that decoding takes

  // A conversation brings its images again with every turn.
  std::mutex known_mutex_;
  std::list<Known> known_;  // the last used first
  size_t known_bytes_ = 0;

  // Last, so that they end first.
  WorkQueue local_;
  WorkQueue remote_;
};

}  // namespace sapwood
