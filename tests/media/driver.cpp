// Decodes the image on standard input, and prints a line of JSON and the pixels for each picture.
//
//   image_driver
//   image_driver qwen2_vl|idefics3 PROCESSOR_JSON PATCH_SIDE CELL_SIDE GRID_SIDE
#include <iostream>
#include <iterator>
#include <string>

#include "media/processor.h"

namespace sapwood::media {
namespace {

void print(const auto& image, std::string_view text) {
  std::cout
      << Json::object({{"width", image.width}, {"height", image.height}, {"text", text}}).dump()
      << '\n';
  std::cout.write(reinterpret_cast<const char*>(image.rgb.data()), std::ssize(image.rgb));
}

Status run(const std::vector<std::string>& words) {
  Result<Image> image = decode_image(std::string(std::istreambuf_iterator(std::cin), {}));
  if (!image) {
    return image.error();
  }
  if (words.empty()) {
    print(*image, "");
    return Ok{};
  }
  const auto make = words[0] == "idefics3" ? make_idefics3_processor : make_qwen2_vl_processor;
  const auto processor = make(Config(*Json::parse(words[1]), "processor"),
                              {0, std::stoi(words[2]), std::stoi(words[3]), std::stoi(words[4])});
  const Result<ProcessedImage> processed = processor->process(*std::move(image));
  if (!processed) {
    return processed.error();
  }
  for (const auto& [text, picture] : processed->parts) {
    SAPWOOD_CHECK(picture->tokens() <= processor->max_tokens());
    SAPWOOD_CHECK(std::ssize(picture->rgb) <=
                  int64_t{picture->tokens()} * processor->max_bytes_per_token());
    print(*picture, text);
  }
  return Ok{};
}

}  // namespace
}  // namespace sapwood::media

int main(int count, char** words) {
  std::ios::sync_with_stdio(false);
  const sapwood::Status status = sapwood::media::run({words + 1, words + count});
  std::cerr << (status ? "" : status.error().message);
  return status ? 0 : 1;
}
