// Qwen's processor keeps an image whole and about its own shape, in whole cells and within bounds
// on its area.
#include <algorithm>
#include <cmath>
#include <utility>

#include "media/processor.h"

namespace sapwood::media {
namespace {

constexpr int kMaxAspectRatio = 200;

class Qwen2VlProcessor final : public ImageProcessor {
 public:
  Qwen2VlProcessor(const Config& config, const TowerGeometry& geometry)
      : ImageProcessor(config, geometry,
                       {Filter::kBicubic,
                        {0.48145466, 0.4578275, 0.40821073},
                        {0.26862954, 0.26130258, 0.27577711}}),
        cell_(geometry.cell_pixels()),
        min_pixels_(config.size("min_pixels", config.section("size").size("shortest_edge", 3136))),
        max_pixels_(
            config.size("max_pixels", config.section("size").size("longest_edge", 1003520))) {
    if (config.size("patch_size", 14) != geometry.patch_side ||
        config.size("merge_size", 2) != geometry.cell_side) {
      throw StartupError("preprocessor_config.json: patch_size and merge_size must be {} and {}",
                         geometry.patch_side, geometry.cell_side);
    }
    if (std::max(min_pixels_, max_pixels_) > kMaxPixels) {
      throw StartupError("preprocessor_config.json: at most {} pixels are supported", kMaxPixels);
    }
  }

  Result<ProcessedImage> process(Image image) const override {
    if (std::max(image.width, image.height) >
        kMaxAspectRatio * std::min(image.width, image.height)) {
      return invalid("it has {} by {} pixels, and one side may be at most {} times the other",
                     image.width, image.height, kMaxAspectRatio);
    }
    const int width = fit(image.width, image);
    const int height = fit(image.height, image);
    return ProcessedImage{{{"", make_picture(resized(std::move(image), width, height))}}};
  }

  // Rounding a thin image's short side up to a cell, or any side of a small one, exceeds a bound.
  int max_tokens() const override {
    const double most = max_pixels_ / (cell_ * cell_);
    const double least = min_pixels_ / (cell_ * cell_);
    return static_cast<int>(std::max({most, std::sqrt(kMaxAspectRatio * most) + 1,
                                      least + 2 * std::sqrt(kMaxAspectRatio * least) + 2}));
  }

  int max_bytes_per_token() const override { return static_cast<int>(kChannels * cell_ * cell_); }
  std::string_view marker() const override { return "<|vision_start|><|image_pad|><|vision_end|>"; }

 private:
  // The new length of one of the image's sides.
  int fit(int side, const Image& image) const {
    const auto nearest = [&](int length) { return std::nearbyint(length / cell_) * cell_; };
    const double area = static_cast<double>(image.width) * image.height;
    const double rounded_area = nearest(image.width) * nearest(image.height);
    double length = nearest(side);
    if (rounded_area > max_pixels_) {
      length = std::max(std::floor(side / std::sqrt(area / max_pixels_) / cell_), 1.0) * cell_;
    } else if (rounded_area < min_pixels_) {
      length = std::ceil(side * std::sqrt(min_pixels_ / area) / cell_) * cell_;
    }
    return static_cast<int>(length);
  }

  double cell_;  // a side, in pixels
  int min_pixels_;
  int max_pixels_;
};

}  // namespace

std::unique_ptr<ImageProcessor> make_qwen2_vl_processor(const Config& config,
                                                        const TowerGeometry& geometry) {
  return std::make_unique<Qwen2VlProcessor>(config, geometry);
}

}  // namespace sapwood::media
