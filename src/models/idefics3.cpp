// Idefics3 and SmolVLM: Llama with a SigLIP tower, which sees an image as square tiles.
#include "base/error.h"
#include "models/llama.h"
#include "models/vision.h"

namespace sapwood {
namespace {

VisionSettings read_tower(const Config& config) {
  const Config vision = read_vision_config(config, {{"num_hidden_layers", 12},
                                                    {"hidden_size", 1152},
                                                    {"intermediate_size", 3072},
                                                    {"num_attention_heads", 16},
                                                    {"image_size", 224},
                                                    {"hidden_act", "gelu_pytorch_tanh"}});
  const int patch_side = vision.size("patch_size", 32);
  const int blocks = bounded_size(vision, "num_hidden_layers", kMaxCount);
  return {
      .processor = VisionSettings::Processor::kIdefics3,
      .image_token = config.integer("image_token_id", 128257),
      .names = {.trunks = {"model.vision_model"},
                .patch_embedding = "embeddings.patch_embedding",
                .grid_embedding = "embeddings.position_embedding",
                .blocks = "encoder.layers",
                .attention_norm = "layer_norm1",
                .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                .attention_output = "self_attn.out_proj",
                .mlp_norm = "layer_norm2"},
      .patch = {.side = patch_side},
      .patch_bias = true,
      .cell_side = config.size("scale_factor", 2),
      .grid_side = bounded_size(vision, "image_size", kMaxCount) / patch_side,
      .blocks = blocks,
      .width = bounded_size(vision, "hidden_size", kMaxWidth),
      .inner_width = bounded_size(vision, "intermediate_size", kMaxWidth),
      .heads = bounded_size(vision, "num_attention_heads", kMaxCount),
      .epsilon = static_cast<float>(vision.number("layer_norm_eps", 1e-6)),
      .nonlinearity = read_nonlinearity(vision),
      .mergers = {{.after_blocks = blocks,
                   .norm = "post_layernorm",
                   .output = "model.connector.modality_projection.proj",
                   .bias = false,
                   .outside_trunk = true}},
      .output_width = config.size("hidden_size"),
  };
}

}  // namespace

Blueprint families::idefics3(const Config& file) {
  if (const std::string type = file.section("text_config").text("model_type", "llama");
      type != "llama") {
    throw StartupError(
        "config.json: text_config has model_type \"{}\", but only llama is supported", type);
  }
  DenseSettings settings =
      read_dense_settings(with_defaults(file, {{"max_position_embeddings", 2048}}));
  settings.decoder.names.trunks = {"model.text_model"};
  return with_vision(llama_blueprint(settings), file, read_tower(file));
}

}  // namespace sapwood
