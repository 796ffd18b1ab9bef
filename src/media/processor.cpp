#include "media/processor.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

namespace sapwood::media {
namespace {

std::array<double, kChannels> read_channels(const Config& config, std::string_view key,
                                            std::array<double, kChannels> values) {
  if (config.json()[key].is_number()) {
    values.fill(config.number(key));
  } else if (const std::vector<double> listed = config.numbers(key); listed.size() == kChannels) {
    std::ranges::copy(listed, values.begin());
  } else if (config.has(key)) {
    throw StartupError("preprocessor_config.json: {} must have {} numbers", key, kChannels);
  }
  return values;
}

Filter read_filter(const Config& config, Filter usual) {
  const int number = config.integer("resample", static_cast<int>(usual));
  if (number < static_cast<int>(Filter::kLanczos) || number > static_cast<int>(Filter::kBicubic)) {
    throw StartupError(
        "preprocessor_config.json: resample is {}, but only 1 (Lanczos), 2 (bilinear) and 3 "
        "(bicubic) are supported",
        number);
  }
  return static_cast<Filter>(number);
}

}  // namespace

size_t ProcessedImage::bytes() const {
  size_t total = 0;
  for (const Part& part : parts) {
    total += sizeof(Picture) + part.picture->rgb.size();
  }
  return total;
}

ImageProcessor::ImageProcessor(const Config& config, const TowerGeometry& geometry,
                               const Defaults& defaults)
    : geometry_(geometry), filter_(read_filter(config, defaults.filter)) {
  if (!config.flag("do_resize", true)) {
    throw StartupError("preprocessor_config.json: do_resize is false, which is not supported");
  }
  const double factor =
      config.flag("do_rescale", true) ? config.number("rescale_factor", 1 / 255.0) : 1;
  const bool normalizes = config.flag("do_normalize", true);
  const auto mean = read_channels(config, "image_mean", defaults.mean);
  const auto deviation = read_channels(config, "image_std", defaults.deviation);
  for (int channel = 0; channel < kChannels; ++channel) {
    scales_[channel] = static_cast<float>(normalizes ? factor / deviation[channel] : factor);
    offsets_[channel] = static_cast<float>(normalizes ? -mean[channel] / deviation[channel] : 0);
    if (!std::isfinite(scales_[channel] + offsets_[channel])) {
      throw StartupError("preprocessor_config.json: image_std must not be 0");
    }
  }
}

Image ImageProcessor::resized(Image image, int width, int height) const {
  return resize(std::move(image), width, height, filter_);
}

// The hash is part of the keys of stored pages, so its first text is the version of its format.
std::shared_ptr<const Picture> ImageProcessor::make_picture(Image image) const {
  constexpr std::string_view kVersion = "sapwood picture 1";
  const std::array<int32_t, 2> size = {image.width, image.height};
  const Digest hash = sha256({std::as_bytes(std::span(kVersion)), std::as_bytes(std::span(size)),
                              std::as_bytes(std::span(scales_)), std::as_bytes(std::span(offsets_)),
                              std::as_bytes(std::span(image.rgb))});
  return std::make_shared<Picture>(Picture{.width = image.width,
                                           .height = image.height,
                                           .rgb = std::move(image.rgb),
                                           .rows = image.height / geometry_.cell_pixels(),
                                           .columns = image.width / geometry_.cell_pixels(),
                                           .hash = hash});
}

}  // namespace sapwood::media
