#include "engine/setup/images.h"

#include <utility>

#include "base/log.h"
#include "base/text_file.h"
#include "layers/vision_settings.h"
#include "media/processor.h"

namespace sapwood {
namespace {

// transformers 5 nests the settings in processor_config.json. Null if neither file has them.
Json read_processor_files(const std::filesystem::path& folder) {
  const auto read = [&](const char* name) {
    return exists(folder / name) ? read_json_file(folder / name) : Json();
  };
  const Json nested = read("processor_config.json")["image_processor"];
  return nested.is_null() ? read("preprocessor_config.json") : nested;
}

Config apply_overrides(Json values, const Json& overrides) {
  const Config all(overrides, "--mm-process-config");
  const Config image = all.section("image");
  if (std::ssize(all.json().as_object()) > (all.has("image") ? 1 : 0)) {
    throw StartupError(R"(--mm-process-config takes only "image", as in {{"image": {{...}}}})");
  }
  if (image.has("size")) {  // Qwen's older names for it would win
    values.erase("min_pixels");
    values.erase("max_pixels");
  }
  for (const auto& [key, value] : image.json().as_object()) {
    values.set(key, value);
  }
  return {std::move(values), "preprocessor_config.json"};
}

}  // namespace

std::shared_ptr<const media::ImageProcessor> open_image_processor(
    const ImageOptions& options, const std::filesystem::path& folder, ModelDescription& model) {
  const std::shared_ptr<const VisionSettings> described = std::exchange(model.vision, nullptr);
  if (!described && options.required) {
    throw StartupError("--enable-multimodal is set, but images are not supported with {}",
                       model.model_type);
  }
  if (!described || options.disabled) {
    return nullptr;
  }
  const Json files = read_processor_files(folder);
  if (!files.is_object() && options.processor_overrides == Json::object()) {
    if (options.required) {
      throw StartupError("{} has no preprocessor_config.json", folder.string());
    }
    log_warning("{} has no preprocessor_config.json, so only text is served", folder.string());
    return nullptr;
  }

  auto vision = std::make_shared<VisionSettings>(*described);
  const auto make = vision->processor == VisionSettings::Processor::kIdefics3
                        ? media::make_idefics3_processor
                        : media::make_qwen2_vl_processor;
  std::shared_ptr<const media::ImageProcessor> processor =
      make(apply_overrides(files.is_object() ? files : Json::object(), options.processor_overrides),
           {vision->image_token, vision->patch.side, vision->cell_side, vision->grid_side});
  vision->patch.scales = processor->scales();
  vision->patch.offsets = processor->offsets();
  vision->max_picture_tokens = processor->max_tokens();
  vision->max_picture_bytes_per_token = processor->max_bytes_per_token();
  model.vision = std::move(vision);
  return processor;
}

}  // namespace sapwood
