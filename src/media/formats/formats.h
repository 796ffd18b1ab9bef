// One decoder for each file format, and what they share.
#pragma once

#include <string>
#include <string_view>

#include "media/image.h"

namespace sapwood::media {

struct Decoded {
  Image image;
  std::string exif;  // a TIFF structure, if the file has one
};

Result<Decoded> decode_jpeg(std::string_view bytes);
Result<Decoded> decode_png(std::string_view bytes);
Result<Decoded> decode_webp(std::string_view bytes);
Result<Decoded> decode_gif(std::string_view bytes);

inline constexpr std::string_view kExifPrefix{"Exif\0\0", 6};

// Comes before any memory is taken for the pixels.
Status check_size(int64_t width, int64_t height);

void lay_on_white(const uint8_t* rgba, Image& image);

}  // namespace sapwood::media
