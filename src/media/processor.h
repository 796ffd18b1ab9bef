// Turns an image into the pictures that a model was trained on, as its Hugging Face processor does.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "base/id.h"
#include "checkpoint/config.h"
#include "media/image.h"
#include "media/resize.h"
#include "step/picture.h"

namespace sapwood::media {

// What takes the place of an image's one token in a prompt: each picture's text and its tokens in
// turn, and then the closing text.
struct ProcessedImage {
  struct Part {
    std::string text;
    std::shared_ptr<const Picture> picture;
  };

  std::vector<Part> parts;
  std::string closing{};

  size_t bytes() const;
};

// What the model's own config demands of its pictures.
struct TowerGeometry {
  TokenId image_token = 0;
  int patch_side = 0;  // in pixels
  int cell_side = 0;   // in patches; a cell becomes a token
  int grid_side = 0;   // in patches, of a tower that takes only one size

  int cell_pixels() const { return patch_side * cell_side; }
};

// Immutable, and safe to use from many threads.
class ImageProcessor {
 public:
  virtual ~ImageProcessor() = default;

  virtual Result<ProcessedImage> process(Image image) const = 0;

  // Bounds on one picture.
  virtual int max_tokens() const = 0;
  virtual int max_bytes_per_token() const = 0;
  // How a text says that an image goes there.
  virtual std::string_view marker() const = 0;

  TokenId image_token() const { return geometry_.image_token; }
  // The tower sees byte * scale + offset.
  const std::array<float, kChannels>& scales() const { return scales_; }
  const std::array<float, kChannels>& offsets() const { return offsets_; }

 protected:
  struct Defaults {
    Filter filter;
    std::array<double, kChannels> mean;
    std::array<double, kChannels> deviation;
  };

  ImageProcessor(const Config& config, const TowerGeometry& geometry, const Defaults& defaults);

  const TowerGeometry& geometry() const { return geometry_; }
  Image resized(Image image, int width, int height) const;
  std::shared_ptr<const Picture> make_picture(Image image) const;

 private:
  TowerGeometry geometry_;
  Filter filter_;
  std::array<float, kChannels> scales_{};
  std::array<float, kChannels> offsets_{};
};

// Both read a preprocessor_config.json, and throw a StartupError for what they cannot follow.
std::unique_ptr<ImageProcessor> make_qwen2_vl_processor(const Config& config,
                                                        const TowerGeometry& geometry);
std::unique_ptr<ImageProcessor> make_idefics3_processor(const Config& config,
                                                        const TowerGeometry& geometry);

}  // namespace sapwood::media
