// Llama 2 and 3.
#include "models/llama.h"

namespace sapwood {
namespace {

// Mixtral is published with a name of its own.
Builder feed_forward_module(const Builder& block) {
  return block.at(block.has("block_sparse_moe.gate.weight") ? "block_sparse_moe" : "mlp");
}

class LlamaBlock final : public Block {
 public:
  LlamaBlock(const Builder& builder, const DenseSettings& settings, int layer)
      : input_layernorm_(load_norm(builder.at("input_layernorm"), settings.decoder.norm)),
        self_attn_(builder.at("self_attn"), settings.attention[layer]),
        post_attention_layernorm_(
            load_norm(builder.at("post_attention_layernorm"), settings.decoder.norm)),
        mlp_(feed_forward_module(builder), settings.feed_forward(layer)) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(self_attn_(step, stream.normed(input_layernorm_)));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
  }

 private:
  Norm input_layernorm_;
  Attention self_attn_;
  Norm post_attention_layernorm_;
  FeedForward mlp_;
};

}  // namespace

Blueprint llama_blueprint(const DenseSettings& settings) {
  return dense_blueprint<LlamaBlock>(settings);
}

Blueprint families::llama(const Config& file) {
  const Config config = with_defaults(file, {{"max_position_embeddings", 2048}});
  return llama_blueprint(read_dense_settings(config));
}

}  // namespace sapwood
