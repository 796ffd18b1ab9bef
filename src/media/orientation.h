// Cameras store pixels as the sensor saw them, and say in EXIF which way is up.
#pragma once

#include <string_view>

#include "media/image.h"

namespace sapwood::media {

// From 1, which is upright, to 8. It is 1 too if the TIFF structure is broken or does not say.
int read_orientation(std::string_view tiff);

Image turn_upright(Image image, int orientation);

}  // namespace sapwood::media
