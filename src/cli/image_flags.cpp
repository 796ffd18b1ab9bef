// The flags of image input.
#include "cli/settings.h"

namespace sapwood::cli {

// clang-format off

FlagGroup image_flags(Settings& settings) {
  ImageOptions& images = settings.engine.images;
  MediaOptions& media = settings.server.media;
  return {"Images", {
    {"enable-multimodal", bind::toggle(images.required),
     "Refuse to start unless the model takes images. One that can does so without this flag."},
    {"disable-images", bind::toggle(images.disabled),
     "Serve only text, and leave the vision tower unloaded."},
    {"mm-process-config", bind::json_object(images.processor_overrides),
     R"(Changes to preprocessor_config.json, as in {"image": {"max_pixels": 1048576}}.)"},
    {"image-cache-tokens", bind::integer(images.cache_tokens, 0, 1 << 24),
     "Image tokens whose features stay on the device. Default: two of the largest images, or 8192."},
    {"max-images-per-request", bind::integer(media.max_images, 1, 4096),
     "Over all prompts of a request."},
    {"max-media-mb", bind::integer(media.max_megabytes, 1, 1024),
     "The size of one image's file, in MiB."},
    {"media-timeout", bind::number(media.timeout_seconds, 0.1, 3600),
     "Seconds that the download of one image may take."},
    {"allowed-media-networks", bind::text(media.allowed_networks, "LIST"),
     "Networks that image URLs may reach besides the public internet, as in 10.0.0.0/8,::1."},
    {"allowed-local-media-path", bind::text(media.allowed_folder, "DIR"),
     "A folder whose files requests may name as images."},
  }};
}

// clang-format on

}  // namespace sapwood::cli
