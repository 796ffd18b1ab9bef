// An image in memory, and the way from a file's bytes to one.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sapwood::media {

inline constexpr int kChannels = 3;
inline constexpr int64_t kMaxPixels = int64_t{1} << 27;  // a phone's largest photo has 108 million
inline constexpr int kMaxSide = 65535;

struct Image {
  Image() = default;
  Image(int columns, int lines)
      : width(columns), height(lines), rgb(size_t{kChannels} * columns * lines) {}

  uint8_t* pixel(int x, int y) { return &rgb[(size_t{1} * y * width + x) * kChannels]; }
  const uint8_t* pixel(int x, int y) const { return &rgb[(size_t{1} * y * width + x) * kChannels]; }

  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;
};

// By its first bytes.
bool is_image_file(std::string_view bytes);

// JPEG, PNG, WebP or GIF. The result is upright as EXIF has it, white where the file is
// transparent, and the first frame of an animation.
Result<Image> decode_image(std::string_view bytes);

}  // namespace sapwood::media
