#include "models/bert.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "layers/linear.h"

namespace sapwood {
namespace {

constexpr std::string_view kRobertaTypes[] = {"camembert", "roberta", "xlm-roberta"};

constexpr std::pair<std::string_view, Nonlinearity> kNonlinearities[] = {
    {"gelu", Nonlinearity::kGelu},          {"gelu_new", Nonlinearity::kGeluTanh},
    {"gelu_fast", Nonlinearity::kGeluTanh}, {"gelu_pytorch_tanh", Nonlinearity::kGeluTanh},
    {"relu", Nonlinearity::kRelu},          {"quick_gelu", Nonlinearity::kQuickGelu},
    {"silu", Nonlinearity::kSilu},          {"swish", Nonlinearity::kSilu}};

struct BertSettings {
  std::string trunk;  // where a checkpoint with a head keeps the rest
  int vocabulary = 0;
  int width = 0;
  int inner_width = 0;
  int layers = 0;
  int heads = 0;
  int positions = 0;
  int types = 0;
  float epsilon = 0;
  Nonlinearity nonlinearity = Nonlinearity::kGelu;
  TokenId padding = -1;  // RoBERTa gives it its id as position, and counts the others from there
};

// The first checkpoints have TensorFlow's names.
LayerNorm load_layer_norm(const Builder& builder, const BertSettings& settings) {
  const Builder norm = builder.at("LayerNorm");
  const auto load = [&](std::string_view name, std::string_view old_name) {
    return norm.load(
        norm.weight(norm.has(old_name) ? old_name : name, {settings.width}, Sharding::replicated())
            .to_floats());
  };
  return {load("weight", "gamma"), load("bias", "beta"), settings.epsilon};
}

Tensor load_table(const Builder& builder, int rows, int width) {
  const float* values =
      builder.load(builder.weight("weight", {rows, width}, Sharding::replicated()).to_floats());
  return Tensor::dense(const_cast<float*>(values), DType::kF32, rows, width);  // it is only read
}

Linear load_dense(const Builder& builder, int inputs, int outputs, Sharding sharding) {
  return {builder, LinearSettings{{"dense"}, inputs, {outputs}, sharding, /*bias=*/true}};
}

// The norm comes after each sum, so the stream itself is what the next product reads.
class Stream {
 public:
  Stream(Step& step, const EncoderOps& ops, Tensor rows, bool has_float_activations)
      : step_(step),
        ops_(ops),
        rows_(rows),
        copy_(has_float_activations ? Tensor{} : step.activations(rows.columns)),
        kept_bytes_(step.arena().used_bytes()) {}

  Normed input() const { return {copy_.rows > 0 ? copy_ : rows_}; }

  void normalize(const LayerNorm& norm) {
    step_.run(ops_, LayerNormArguments{norm, rows_, rows_, copy_});
  }

  void add(const Pending& output, const LayerNorm& norm) {
    output.sum(step_, rows_, /*accumulate=*/true);
    step_.arena().rewind(kept_bytes_);
    normalize(norm);
  }

 private:
  Step& step_;
  const EncoderOps& ops_;
  Tensor rows_;  // float32
  Tensor copy_;  // in the activation type, if that is another
  int64_t kept_bytes_;
};

int inner_unit(const Builder& layer, const BertSettings& settings) {
  return input_unit(layer.weight("output.dense.weight", {settings.width, settings.inner_width},
                                 Sharding::replicated()),
                    layer.peer());
}

struct BertLayer {
  BertLayer(const Builder& builder, const BertSettings& settings)
      : qkv(builder.at("attention.self"),
            LinearSettings{.modules = {"query", "key", "value"},
                           .inputs = settings.width,
                           .outputs = std::vector(3, settings.width),
                           .sharding = Sharding::by_outputs(settings.width / settings.heads),
                           .bias = true}),
        attention_output(load_dense(builder.at("attention.output"), settings.width, settings.width,
                                    Sharding::by_inputs(settings.width / settings.heads))),
        attention_norm(load_layer_norm(builder.at("attention.output"), settings)),
        intermediate(load_dense(builder.at("intermediate"), settings.width, settings.inner_width,
                                Sharding::by_outputs(inner_unit(builder, settings)))),
        output(load_dense(builder.at("output"), settings.inner_width, settings.width,
                          Sharding::by_inputs(inner_unit(builder, settings)))),
        output_norm(load_layer_norm(builder.at("output"), settings)) {}

  Linear qkv;
  Linear attention_output;
  LayerNorm attention_norm;
  Linear intermediate;
  Linear output;
  LayerNorm output_norm;
};

class Bert final : public Encoder {
 public:
  Bert(const Builder& trunk, BertSettings given) : settings_(std::move(given)) {
    const int width = settings_.width;
    const int head_size = width / settings_.heads;
    const int heads = heads_per_rank(settings_.heads, "attention heads", trunk.mesh());
    ops_ = trunk.bind_encoder_ops({heads, head_size, 1 / std::sqrt(static_cast<float>(head_size)),
                                   trunk.limits().step_tokens});
    const Builder embeddings = trunk.at("embeddings");
    const WeightSource words = embeddings.weight(
        "word_embeddings.weight", {settings_.vocabulary, width}, Sharding::replicated());
    words_ = embeddings.bind_embedding({embeddings.load(MatrixSpec{{words}})});
    positions_ = load_table(embeddings.at("position_embeddings"), settings_.positions, width);
    types_ = load_table(embeddings.at("token_type_embeddings"), settings_.types, width);
    if (settings_.types == 1 || settings_.padding >= 0) {
      types_.stride = 0;  // every token has the first type
    }
    norm_ = load_layer_norm(embeddings, settings_);
    for (int layer = 0; layer < settings_.layers; ++layer) {
      layers_.emplace_back(trunk.at(format("encoder.layer.{}", layer)), settings_);
    }
  }

  void number(std::span<const TokenId> tokens, std::span<int32_t> positions) const override {
    int last = settings_.padding;
    std::ranges::transform(tokens, positions.begin(), [&](TokenId token) {
      return token == settings_.padding ? token : ++last;
    });
  }

  Tensor forward(Step& step, const EncoderInput& input) const override {
    const Tensor rows = step.floats(settings_.width);
    step.run(*words_, step.batch().tokens, rows);
    step.run(*ops_, TableArguments{types_, input.types, rows});
    step.run(*ops_, TableArguments{positions_, input.positions, rows});
    Stream stream(step, *ops_, rows, step.activations(0).dtype == DType::kF32);
    stream.normalize(norm_);
    for (const BertLayer& layer : layers_) {
      const Tensor qkv = layer.qkv(step, stream.input());
      const Tensor attended = step.activations(qkv.columns / 3);
      step.run(*ops_, SegmentAttentionArguments{input.segments, qkv, attended});
      stream.add(layer.attention_output.deferred(attended), layer.attention_norm);

      const Tensor inner = layer.intermediate(step, stream.input());
      step.run(*ops_, NonlinearityArguments{settings_.nonlinearity, inner});
      stream.add(layer.output.deferred(inner), layer.output_norm);
    }
    return rows;
  }

 private:
  BertSettings settings_;
  std::unique_ptr<EncoderOps> ops_;
  std::unique_ptr<EmbeddingOp> words_;
  Tensor positions_;
  Tensor types_;
  LayerNorm norm_;
  std::vector<BertLayer> layers_;
};

Nonlinearity read_nonlinearity(const Config& config) {
  const std::string name = config.text("hidden_act", "gelu");
  for (const auto& [known, kind] : kNonlinearities) {
    if (name == known) {
      return kind;
    }
  }
  throw StartupError("config.json: hidden_act \"{}\" is not supported", name);
}

BertSettings read_settings(const Config& config, bool is_roberta) {
  if (const auto kind = config.text("position_embedding_type", "absolute"); kind != "absolute") {
    throw StartupError("config.json: position_embedding_type \"{}\" is not supported", kind);
  }
  if (config.flag("is_decoder", false)) {
    throw StartupError("config.json: is_decoder is not supported for this family");
  }
  BertSettings settings{.trunk = is_roberta ? "roberta" : "bert",
                        .vocabulary = config.size("vocab_size"),
                        .width = config.size("hidden_size", 768),
                        .inner_width = config.size("intermediate_size", 3072),
                        .layers = config.size("num_hidden_layers", 12),
                        .heads = config.size("num_attention_heads", 12),
                        .positions = config.size("max_position_embeddings", 512),
                        .types = config.size("type_vocab_size", 2),
                        .epsilon = static_cast<float>(config.number("layer_norm_eps", 1e-12)),
                        .nonlinearity = read_nonlinearity(config),
                        .padding = is_roberta ? config.integer("pad_token_id", 1) : -1};
  if (settings.width % settings.heads != 0) {
    throw StartupError("config.json: hidden_size is no multiple of num_attention_heads");
  }
  if (settings.padding < -1 || settings.padding >= settings.positions - 1) {
    throw StartupError("config.json: pad_token_id leaves none of max_position_embeddings");
  }
  return settings;
}

}  // namespace

std::optional<Embedder> describe_bert(const Config& config, bool classifies) {
  const std::string model_type = config.text("model_type", "");
  const bool is_roberta = std::ranges::count(kRobertaTypes, model_type) > 0;
  if (!is_roberta && model_type != "bert") {
    return std::nullopt;
  }
  const BertSettings settings = read_settings(config, is_roberta);
  Embedder embedder{.poolings = {Pooling::kFirst}, .width = settings.width};
  embedder.model.model_type = model_type;
  embedder.model.vocabulary = settings.vocabulary;
  embedder.model.context_tokens = settings.positions - settings.padding - 1;
  embedder.model.quantization = config.json()["quantization_config"];
  embedder.encoder = [settings](const Builder& builder) {
    const Builder nested = builder.at(settings.trunk);
    const bool is_nested = nested.has("embeddings.word_embeddings.weight");
    return std::make_unique<Bert>(is_nested ? nested : builder, settings);
  };
  if (classifies) {
    embedder.labels = read_labels(config);
    const int labels = static_cast<int>(embedder.labels.size());
    embedder.head = {{is_roberta ? "classifier.dense" : "bert.pooler.dense", settings.width, true,
                      Squash::kTanh},
                     {is_roberta ? "classifier.out_proj" : "classifier", labels, true}};
  }
  return embedder;
}

}  // namespace sapwood
