// Finds the images that a request names, and puts them into its prompts. Failures go to
// `call.fields`.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "server/api/routes.h"
#include "server/image_loader.h"

namespace sapwood {

using ImageSources = std::vector<ImageSource>;  // of one prompt

// Leaves a part {"type": "image"} in `messages` for each, which is what templates expect.
ImageSources take_chat_images(Call& call);

// Removes SGLang's `image_data` from the body, and returns a list for each prompt.
std::vector<ImageSources> take_image_data(Call& call, size_t prompts, bool is_batch);

// As `take_image_data`, for the inputs in the field `name`, which may also be {"text", "image"}.
std::vector<ImageSources> take_input_images(Call& call, std::string_view name);

// Turns the one token that stands for each image into all of its tokens, unless a prompt has those
// already. A request may call this once. While its images load, the call fails and is postponed.
void add_images(Call& call, std::vector<ImageSources> sources, std::span<Prompt> prompts);

}  // namespace sapwood
