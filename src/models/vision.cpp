#include "models/vision.h"

#include <utility>

#include "base/error.h"
#include "models/dense.h"

namespace sapwood {

Config read_vision_config(const Config& config, std::initializer_list<Json::Member> defaults) {
  return {with_defaults(config.section("vision_config"), defaults).json(),
          "config.json: vision_config"};
}

Nonlinearity read_nonlinearity(const Config& vision) {
  using enum Nonlinearity;
  constexpr std::pair<std::string_view, Nonlinearity> kNames[] = {
      {"gelu", kGelu},         {"gelu_pytorch_tanh", kGeluTanh},
      {"gelu_new", kGeluTanh}, {"quick_gelu", kQuickGelu},
      {"silu", kSilu},         {"relu", kRelu}};
  const std::string name = vision.text("hidden_act");
  for (const auto& [known, kind] : kNames) {
    if (name == known) {
      return kind;
    }
  }
  throw StartupError("config.json: vision_config has hidden_act \"{}\", which is not supported",
                     name);
}

Blueprint with_vision(Blueprint decoder, const Config& config, VisionSettings vision) {
  const auto require = [](bool holds, std::string_view rule) {
    if (!holds) {
      throw StartupError("config.json: {}", rule);
    }
  };
  constexpr int kMaxSide = 64;
  require(vision.image_token >= 0 && vision.image_token < decoder.vocabulary,
          "image_token_id is outside the vocabulary");
  require(vision.patch.side <= kMaxSide && vision.patch.frames <= kMaxSide &&
              vision.cell_side <= kMaxSide && vision.width <= kMaxWidth / vision.cell_patches(),
          "vision_config's patches, or the cells that they merge into, are too large");
  require(vision.width % (vision.heads * (vision.rope_theta > 0 ? 4 : 1)) == 0,
          "vision_config's width does not divide into its heads, or those into rotary axes");
  require(vision.output_width == config.size("hidden_size"),
          "vision_config's output is not as wide as hidden_size");
  for (const MergerSettings& merger : vision.mergers) {
    require(merger.after_blocks > 0 && merger.after_blocks <= vision.blocks,
            "vision_config's deepstack_visual_indexes name a block that it lacks");
  }
  decoder.vision = std::make_shared<VisionSettings>(std::move(vision));
  return decoder;
}

}  // namespace sapwood
