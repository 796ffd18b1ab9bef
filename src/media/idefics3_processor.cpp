// Idefics3's processor stretches an image to a grid of square tiles, and follows those with the
// whole image as one more. Text between them says which is which.
#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "media/processor.h"

namespace sapwood::media {
namespace {

constexpr int kMaxLongSide = 4096;
constexpr const char* kBorder = "<fake_token_around_image>";

// The size at which the longer side is `length`, and the other what `round` makes of its share.
struct Size {
  Size(const Image& image, int length, const auto& round) {
    const double ratio = static_cast<double>(image.width) / image.height;
    const bool is_wide = image.width >= image.height;
    const int other =
        std::max(round(static_cast<int>(is_wide ? length / ratio : length * ratio)), 1);
    width = is_wide ? length : other;
    height = is_wide ? other : length;
  }

  int width;
  int height;
};

Image crop(const Image& image, int left, int top, int side) {
  Image square(side, side);
  for (int y = 0; y < side; ++y) {
    std::copy_n(image.pixel(left, top + y), side * kChannels, square.pixel(0, y));
  }
  return square;
}

class Idefics3Processor final : public ImageProcessor {
 public:
  Idefics3Processor(const Config& config, const TowerGeometry& geometry)
      : ImageProcessor(config, geometry, {Filter::kLanczos, {0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}}),
        long_side_(config.has("size") ? config.section("size").size("longest_edge") : 1456),
        tile_side_(config.section("max_image_size").size("longest_edge", 364)),
        splits_(config.flag("do_image_splitting", true)) {
    if (tile_side_ / geometry.patch_side != geometry.grid_side || geometry.grid_side == 0 ||
        geometry.grid_side % geometry.cell_side != 0) {
      throw StartupError(
          "preprocessor_config.json: max_image_size must hold the {} patches a side of the model's "
          "image_size, and scale_factor must divide those",
          geometry.grid_side);
    }
    if (long_side_ > kMaxLongSide) {
      throw StartupError("preprocessor_config.json: size may have a longest_edge of at most {}",
                         kMaxLongSide);
    }
  }

  Result<ProcessedImage> process(Image image) const override {
    const Size size(image, long_side_, [](int side) { return round_up(side, 2); });
    image = resized(std::move(image), size.width, size.height);
    ProcessedImage processed{.closing = kBorder};
    std::string text;
    if (splits_) {
      const auto whole_tiles = [&](int side) { return round_up(std::max(side, 1), tile_side_); };
      const Size grid(image, whole_tiles(std::max(image.width, image.height)), whole_tiles);
      image = resized(std::move(image), grid.width, grid.height);
      if (std::max(image.width, image.height) > tile_side_) {
        add_tiles(image, processed);
        text = "\n\n";
      }
    }
    processed.parts.push_back({text + kBorder + "<global-img>",
                               make_picture(resized(std::move(image), tile_side_, tile_side_))});
    return processed;
  }

  int max_tokens() const override {
    const int cells = geometry().grid_side / geometry().cell_side;
    return cells * cells;
  }
  int max_bytes_per_token() const override {
    return ceil_div(kChannels * tile_side_ * tile_side_, max_tokens());
  }
  std::string_view marker() const override { return "<image>"; }

 private:
  void add_tiles(const Image& image, ProcessedImage& processed) const {
    for (int row = 0; row < image.height / tile_side_; ++row) {
      for (int column = 0; column < image.width / tile_side_; ++column) {
        processed.parts.push_back(
            {format("{}{}<row_{}_col_{}>", row > 0 && column == 0 ? "\n" : "", kBorder, row + 1,
                    column + 1),
             make_picture(crop(image, column * tile_side_, row * tile_side_, tile_side_))});
      }
    }
  }

  int long_side_;
  int tile_side_;
  bool splits_;
};

}  // namespace

std::unique_ptr<ImageProcessor> make_idefics3_processor(const Config& config,
                                                        const TowerGeometry& geometry) {
  return std::make_unique<Idefics3Processor>(config, geometry);
}

}  // namespace sapwood::media
