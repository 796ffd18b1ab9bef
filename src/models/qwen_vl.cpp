// Qwen2 and Qwen3 with a tower that takes an image whole, at its own shape, and with positions on
// three axes. Qwen2.5's tower attends mostly within windows. Qwen3's learns embeddings of places,
// and also feeds the decoder's first layers from some of its own.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/dense.h"
#include "models/vision.h"

namespace sapwood {
namespace {

constexpr std::string_view kRopeKeys[] = {"rope_parameters", "rope_scaling"};

// For text, the type "mrope" is plain rotation.
Config as_text_config(const Config& file) {
  Json values = file.json();
  for (const std::string_view key : kRopeKeys) {
    const Config rope = file.section(key);
    if (rope.text("rope_type", rope.text("type", "")) == "mrope") {
      Json plain = rope.json();
      plain.set("rope_type", "default");
      values.set(key, std::move(plain));
    }
  }
  return {std::move(values), "config.json"};
}

RotaryAxes read_axes(const Config& config, RotaryAxes axes) {
  for (const std::string_view key : kRopeKeys) {
    if (const Config rope = config.section(key); rope.has("mrope_section")) {
      const std::vector<int> pairs = rope.token_ids("mrope_section");
      if (pairs.size() != axes.pairs.size() || std::ranges::min(pairs) < 0 ||
          std::ranges::max(pairs) > kMaxCount) {
        throw StartupError("config.json: mrope_section must list the pairs of three axes");
      }
      std::ranges::copy(pairs, axes.pairs.begin());
    }
  }
  return axes;
}

VisionSettings read_tower(const Config& config, const Config& vision, std::string_view width_key) {
  const double theta = vision.section("rope_parameters").number("rope_theta", 10000);
  if (!(theta > 0)) {
    throw StartupError("config.json: vision_config's rope_theta must be positive");
  }
  const int blocks = bounded_size(vision, "depth", kMaxCount);
  return {
      .image_token = config.integer("image_token_id", 151655),
      .names = {.trunks = {"visual", "model.visual"},
                .patch_embedding = "patch_embed.proj",
                .grid_embedding = "pos_embed",
                .blocks = "blocks"},
      .patch = {.side = vision.size("patch_size", 14),
                .frames = vision.size("temporal_patch_size", 2)},
      .reads_video = true,
      .cell_side = vision.size("spatial_merge_size", 2),
      .blocks = blocks,
      .width = bounded_size(vision, width_key, kMaxWidth),
      .heads = bounded_size(vision, "num_heads", kMaxCount),
      .nonlinearity = read_nonlinearity(vision),
      .rope_theta = theta,
      .mergers = {{.after_blocks = blocks,
                   .norm = "merger.ln_q",
                   .hidden = "merger.mlp.0",
                   .output = "merger.mlp.2"}},
      .output_width = vision.size("out_hidden_size", 3584),
      .text_axes = read_axes(config, {{16, 24, 24}}),
  };
}

Blueprint qwen2_decoder(const Config& file) {
  return families::qwen2(with_defaults(as_text_config(file), {{"num_key_value_heads", 8},
                                                              {"rms_norm_eps", 1e-5},
                                                              {"rope_theta", 1e6},
                                                              {"max_window_layers", 80}}));
}

MergerSettings qwen3_merger(const std::string& name, int after_blocks, bool norms_cells) {
  return {.after_blocks = after_blocks,
          .norm = name + ".norm",
          .norms_cells = norms_cells,
          .hidden = name + ".linear_fc1",
          .output = name + ".linear_fc2"};
}

}  // namespace

Blueprint families::qwen2_vl(const Config& file) {
  const Config vision = read_vision_config(
      file, {{"depth", 32}, {"embed_dim", 1280}, {"num_heads", 16}, {"hidden_act", "quick_gelu"}});
  VisionSettings tower = read_tower(file, vision, "embed_dim");
  const double inner_width = tower.width * vision.number("mlp_ratio", 4);
  tower.inner_width = static_cast<int>(std::clamp<double>(inner_width, 1, kMaxWidth));
  tower.output_width = vision.size("hidden_size", 3584);
  return with_vision(qwen2_decoder(file), file, tower);
}

Blueprint families::qwen2_5_vl(const Config& file) {
  const Config vision =
      read_vision_config(file, {{"depth", 32},
                                {"hidden_size", 3584},
                                {"intermediate_size", 3420},
                                {"num_heads", 16},
                                {"hidden_act", "silu"},
                                {"fullatt_block_indexes", Json::array({7, 15, 23, 31})}});
  VisionSettings tower = read_tower(file, vision, "hidden_size");
  tower.names.up = {"mlp.gate_proj", "mlp.up_proj"};
  tower.names.down = "mlp.down_proj";
  tower.inner_width = bounded_size(vision, "intermediate_size", kMaxWidth);
  tower.rms_norms = true;
  tower.window_side = vision.size("window_size", 112) / tower.cell_side / tower.patch.side;
  tower.whole_blocks = vision.token_ids("fullatt_block_indexes");
  if (tower.nonlinearity != Nonlinearity::kSilu || tower.window_side == 0) {
    throw StartupError(
        "config.json: vision_config needs the hidden_act silu, and a window_size of at least one "
        "token");
  }
  return with_vision(qwen2_decoder(file), file, tower);
}

Blueprint families::qwen3_vl(const Config& file) {
  const Config vision =
      read_vision_config(file, {{"depth", 27},
                                {"hidden_size", 1152},
                                {"intermediate_size", 4304},
                                {"num_heads", 16},
                                {"patch_size", 16},
                                {"hidden_act", "gelu_pytorch_tanh"},
                                {"num_position_embeddings", 2304},
                                {"deepstack_visual_indexes", Json::array({8, 16, 24})}});
  VisionSettings tower = read_tower(file, vision, "hidden_size");
  tower.names.up = {"mlp.linear_fc1"};
  tower.names.down = "mlp.linear_fc2";
  tower.inner_width = bounded_size(vision, "intermediate_size", kMaxWidth);
  tower.patch_bias = true;
  tower.grid_side =
      static_cast<int>(std::sqrt(bounded_size(vision, "num_position_embeddings", kMaxWidth)));
  tower.text_axes = read_axes(file, {.pairs = {24, 20, 20}, .interleaved = true});

  // The decoder gets their features in the order in which the tower makes them.
  std::vector<MergerSettings> early;
  for (const int block : vision.token_ids("deepstack_visual_indexes")) {
    early.push_back(qwen3_merger(format("deepstack_merger_list.{}", early.size()),
                                 std::min(block, kMaxCount) + 1, /*norms_cells=*/true));
  }
  std::ranges::stable_sort(early, {}, &MergerSettings::after_blocks);
  tower.mergers = {qwen3_merger("merger", tower.blocks, /*norms_cells=*/false)};
  tower.mergers.insert(tower.mergers.end(), early.begin(), early.end());

  const Config text = with_defaults(as_text_config(file),
                                    {{"rope_theta", 5e5}, {"max_position_embeddings", 128000}});
  return with_vision(qwen3(text), file, tower);
}

}  // namespace sapwood
