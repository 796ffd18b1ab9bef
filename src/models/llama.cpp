// Llama 2 and 3.
#include "models/llama.h"

namespace sapwood {
namespace {

class LlamaBlock final : public Block {
 public:
  LlamaBlock(const Builder& builder, const DenseSettings& settings, int layer)
      : input_layernorm_(load_norm(builder.at("input_layernorm"), settings.decoder.norm)),
        self_attn_(builder.at("self_attn"), settings.attention[layer]),
        post_attention_layernorm_(
            load_norm(builder.at("post_attention_layernorm"), settings.decoder.norm)),
        mlp_(builder.at("mlp"), settings.mlp) {}

  void forward(Step& step, Residual& stream) const override {
    stream.add(self_attn_(step, stream.normed(input_layernorm_)));
    stream.add(mlp_(step, stream.normed(post_attention_layernorm_)));
  }

 private:
  Norm input_layernorm_;
  Attention self_attn_;
  Norm post_attention_layernorm_;
  Mlp mlp_;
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
