#include "media/orientation.h"

#include <algorithm>

namespace sapwood::media {

int read_orientation(std::string_view tiff) {
  constexpr size_t kOrientationTag = 0x0112;
  constexpr size_t kEntryBytes = 12;
  constexpr size_t kLongType = 4;
  const bool is_little_endian = tiff.starts_with("II");
  // 0 beyond the end.
  const auto number = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t index = 0; index < bytes && offset + bytes <= tiff.size(); ++index) {
      const size_t place = offset + (is_little_endian ? bytes - 1 - index : index);
      value = value << 8 | static_cast<uint8_t>(tiff[place]);
    }
    return value;
  };
  if (number(2, 2) != 42) {
    return 1;
  }
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + index * kEntryBytes;
    if (number(entry, 2) == kOrientationTag) {
      const size_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
      return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
    }
  }
  return 1;
}

Image turn_upright(Image image, int orientation) {
  if (orientation == 1) {
    return image;
  }
  // Of the stored image.
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_y =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool transposes = orientation >= 5;
  Image upright = transposes ? Image(image.height, image.width) : Image(image.width, image.height);
  for (int y = 0; y < image.height; ++y) {
    const int line = mirrors_y ? image.height - 1 - y : y;
    for (int x = 0; x < image.width; ++x) {
      const int column = mirrors_x ? image.width - 1 - x : x;
      std::copy_n(image.pixel(x, y), kChannels,
                  transposes ? upright.pixel(line, column) : upright.pixel(column, line));
    }
  }
  return upright;
}

}  // namespace sapwood::media
