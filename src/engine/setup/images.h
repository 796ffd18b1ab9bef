// Joins a model's vision tower to its image processor.
#pragma once

#include <filesystem>
#include <memory>

#include "engine/setup/options.h"
#include "models/registry.h"

namespace sapwood {

namespace media {
class ImageProcessor;
}

// Completes the model's vision settings from the processor's files in `folder`. If the server is
// to take no images, drops them and returns null. Throws a StartupError.
std::shared_ptr<const media::ImageProcessor> open_image_processor(
    const ImageOptions& options, const std::filesystem::path& folder, ModelDescription& model);

}  // namespace sapwood
