#include "server/image_loader.h"

#include <algorithm>
#include <sstream>
#include <thread>
#include <utility>

namespace sapwood {
namespace {

constexpr int kDownloads = 32;
constexpr size_t kMaxQueuedImages = 16384;
constexpr size_t kMaxRequestPixelBytes = size_t{1} << 30;
constexpr size_t kMaxKnownBytes = 256 << 20;
constexpr size_t kMaxKnownImages = 1024;

int decoder_count() {
  return static_cast<int>(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U));
}

}  // namespace

media::SourceRules read_source_rules(const MediaOptions& options) {
  media::SourceRules rules{.max_bytes = static_cast<size_t>(options.max_megabytes) << 20,
                           .timeout_seconds = options.timeout_seconds};
  std::istringstream list(options.allowed_networks);
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    const std::optional<media::Network> network = media::Network::parse(item);
    if (!network) {
      throw StartupError("--allowed-media-networks has '{}', which is not like 10.0.0.0/8", item);
    }
    rules.allowed_networks.push_back(*network);
  }
  if (!options.allowed_folder.empty()) {
    std::error_code error;
    rules.allowed_folder = std::filesystem::canonical(options.allowed_folder, error);
    if (error || !is_directory(rules.allowed_folder)) {
      throw StartupError("--allowed-local-media-path {} is not a folder", options.allowed_folder);
    }
  }
  return rules;
}

class PendingImages::Watch final : public WaitingSource {
 public:
  explicit Watch(std::shared_ptr<PendingImages> images) : images_(std::move(images)) {}

  ~Watch() override {
    const std::lock_guard lock(images_->mutex_);
    images_->wake_ = nullptr;
  }

 private:
  std::shared_ptr<PendingImages> images_;
};

std::unique_ptr<BodySource> PendingImages::watch(const Wake& wake) {
  const std::lock_guard lock(mutex_);
  if (missing_ == 0) {
    return nullptr;
  }
  wake_ = wake;
  return std::make_unique<Watch>(shared_from_this());
}

Result<std::vector<SharedImage>> PendingImages::outcome() {
  std::unique_lock lock(mutex_);
  settled_.wait(lock, [this] { return missing_ == 0; });
  if (error_) {
    return *error_;
  }
  return images_;
}

bool PendingImages::is_settled() {
  const std::lock_guard lock(mutex_);
  return missing_ == 0;
}

void PendingImages::deliver(size_t index, Result<SharedImage> image) {
  const std::lock_guard lock(mutex_);
  if (missing_ == 0) {
    return;
  }
  if (!image) {
    error_ = image.error();
  } else if (bytes_ += (*image)->bytes(); bytes_ > kMaxRequestPixelBytes) {
    error_ = invalid("the images of a request may take at most {} once resized",
                     format_bytes(kMaxRequestPixelBytes));
  } else {
    images_[index] = *std::move(image);
  }
  missing_ = error_ ? 0 : missing_ - 1;
  if (missing_ == 0) {
    settled_.notify_all();
    if (wake_) {
      wake_();
    }
  }
}

ImageLoader::ImageLoader(const MediaOptions& options,
                         std::shared_ptr<const media::ImageProcessor> processor)
    : rules_(read_source_rules(options)),
      processor_(std::move(processor)),
      decoders_(decoder_count()),
      local_(decoder_count()),
      remote_(kDownloads) {}

Result<std::shared_ptr<PendingImages>> ImageLoader::start(std::vector<ImageSource> sources) {
  if (queued_ + sources.size() > kMaxQueuedImages) {
    return Error{.message = format("{} images are waiting to be read", queued_.load()),
                 .kind = ErrorKind::kUnavailable};
  }
  queued_ += sources.size();
  auto pending = std::make_shared<PendingImages>(sources.size());
  for (size_t index = 0; index < sources.size(); ++index) {
    WorkQueue& queue = media::is_remote(sources[index].url) ? remote_ : local_;
    queue.post([this, index, source = std::move(sources[index]), weak = std::weak_ptr(pending)] {
      --queued_;
      const auto is_wanted = [&] {
        const std::shared_ptr<PendingImages> owner = weak.lock();
        return owner && !owner->is_settled() && !is_closing_;
      };
      Result<SharedImage> image = load(source.url, is_wanted);
      if (!image) {
        image = Error{.message = sapwood::format("the image in {} cannot be used: {}", source.param,
                                                 image.error().message),
                      .param = source.param};
      }
      if (const std::shared_ptr<PendingImages> owner = weak.lock()) {
        owner->deliver(index, std::move(image));
      }
    });
  }
  return pending;
}

Result<SharedImage> ImageLoader::load(const std::string& url,
                                      const std::function<bool()>& is_wanted) {
  if (!is_wanted()) {
    return invalid("its request has ended");
  }
  const Result<std::string> file = media::read_source(url, rules_, is_wanted);
  if (!file) {
    return file.error();
  }
  const Digest file_hash = sha256(*file);
  if (SharedImage image = recall(file_hash)) {
    return image;
  }
  decoders_.acquire();
  Result<media::ProcessedImage> processed = process(*file);
  decoders_.release();
  if (!processed) {
    return processed.error();
  }
  SharedImage image = std::make_shared<media::ProcessedImage>(*std::move(processed));
  remember({file_hash, image});
  return image;
}

Result<media::ProcessedImage> ImageLoader::process(std::string_view file) {
  try {
    Result<media::Image> image = media::decode_image(file);
    if (!image) {
      return image.error();
    }
    return processor_->process(*std::move(image));
  } catch (const std::bad_alloc&) {
    return invalid("the server has too little memory for it");
  }
}

SharedImage ImageLoader::recall(const Digest& file_hash) {
  const std::lock_guard lock(known_mutex_);
  const auto found = std::ranges::find(known_, file_hash, &Known::file_hash);
  if (found == known_.end()) {
    return nullptr;
  }
  known_.splice(known_.begin(), known_, found);
  return found->image;
}

void ImageLoader::remember(Known known) {
  const std::lock_guard lock(known_mutex_);
  known_bytes_ += known.image->bytes();
  known_.push_front(std::move(known));
  while (known_bytes_ > kMaxKnownBytes || known_.size() > kMaxKnownImages) {
    known_bytes_ -= known_.back().image->bytes();
    known_.pop_back();
  }
}

}  // namespace sapwood
