// Antialiased resizing that gives the bytes that torchvision gives.
#pragma once

#include "media/image.h"

namespace sapwood::media {

// Numbered as `resample` is in a processor's config.
enum class Filter : uint8_t { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

Image resize(Image image, int width, int height, Filter filter);

}  // namespace sapwood::media
