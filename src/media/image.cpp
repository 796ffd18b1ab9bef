#include "media/image.h"

#include <algorithm>
#include <utility>

#include "media/formats/formats.h"
#include "media/orientation.h"

namespace sapwood::media {
namespace {

using Decoder = Result<Decoded> (*)(std::string_view);

Decoder find_decoder(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8\xFF")) {
    return decode_jpeg;
  }
  if (bytes.starts_with("\x89PNG\r\n\x1A\n")) {
    return decode_png;
  }
  if (bytes.starts_with("GIF87a") || bytes.starts_with("GIF89a")) {
    return decode_gif;
  }
  const bool is_webp =
      bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
  return is_webp ? decode_webp : nullptr;
}

}  // namespace

Status check_size(int64_t width, int64_t height) {
  if (std::min(width, height) < 1 || std::max(width, height) > kMaxSide ||
      width * height > kMaxPixels) {
    return invalid("it has {} by {} pixels, and the limits are {} on a side and {} in all", width,
                   height, kMaxSide, kMaxPixels);
  }
  return Ok{};
}

void lay_on_white(const uint8_t* rgba, Image& image) {
  for (size_t byte = 0; byte < image.rgb.size(); byte += kChannels, rgba += kChannels + 1) {
    const int alpha = rgba[kChannels];
    for (int channel = 0; channel < kChannels; ++channel) {
      image.rgb[byte + channel] = (rgba[channel] * alpha + 255 * (255 - alpha) + 127) / 255;
    }
  }
}

bool is_image_file(std::string_view bytes) {
  return find_decoder(bytes) != nullptr;
}

Result<Image> decode_image(std::string_view bytes) {
  const Decoder decode = find_decoder(bytes);
  if (decode == nullptr) {
    return invalid("it is not a JPEG, PNG, WebP or GIF file");
  }
  Result<Decoded> decoded = decode(bytes);
  if (!decoded) {
    return decoded.error();
  }
  std::string_view exif = decoded->exif;
  exif.remove_prefix(exif.starts_with(kExifPrefix) ? kExifPrefix.size() : 0);
  return turn_upright(std::move(decoded->image), read_orientation(exif));
}

}  // namespace sapwood::media
