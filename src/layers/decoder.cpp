#include "layers/decoder.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/strings.h"
#include "layers/relay.h"

namespace sapwood {
namespace {

constexpr std::string_view kHead = "lm_head.weight";

bool have_equal_bytes(const WeightSource& first, const WeightSource& second) {
  if (first.dtype != second.dtype) {
    return false;
  }
  constexpr int64_t kBlockBytes = 1 << 20;
  const int64_t bytes = first.elements() * element_bytes(first.dtype);
  std::vector<std::byte> first_block;
  std::vector<std::byte> second_block;
  for (int64_t offset = 0; offset < bytes; offset += kBlockBytes) {
    first_block.resize(std::min(kBlockBytes, bytes - offset));
    second_block.resize(first_block.size());
    first.read(offset, first_block);
    second.read(offset, second_block);
    if (std::memcmp(first_block.data(), second_block.data(), first_block.size()) != 0) {
      return false;
    }
  }
  return true;
}

// The prefix of the trunk's names. A checkpoint with no head, such as an embedder's, may have none.
std::string find_trunk(const Builder& builder, const DecoderNames& names) {
  const auto found = std::ranges::find_if(names.trunks, [&](const std::string& trunk) {
    return builder.at(trunk).at(names.norm).has("weight");
  });
  if (found != names.trunks.end()) {
    return *found + '.';
  }
  return builder.at(names.norm).has("weight") ? "" : names.trunks.front() + '.';
}

}  // namespace

Decoder::Decoder(const Builder& builder, const DecoderSettings& settings,
                 const BlockFactory& make_block)
    : settings_(settings), stage_(builder.stage()), own_layers_(stage_.portion(settings.layers)) {
  if (stage_.peers > settings.layers) {
    throw StartupError("--pp-size {} is more than the model's {} layers", stage_.peers,
                       settings.layers);
  }
  const std::string trunk = find_trunk(builder, settings.names);
  load_embedding_and_head(builder, format("{}{}.weight", trunk, settings.names.embedding));
  adapt_ends(builder.adaptable());
  for (int layer = own_layers_.first; layer < own_layers_.end(); ++layer) {
    layers_.push_back(
        make_block(builder.at(format("{}layers.{}", trunk, layer)).adaptable(), layer));
  }
  if (stage_.peers > 1) {
    selection_ = builder.shared_selection();
    const std::vector<int>& all = builder.outline().tapped_layers;
    const int end = is_last_stage() ? own_layers_.first : own_layers_.end();
    taps_.assign(all.begin(), std::ranges::lower_bound(all, end));
  }
  if (is_last_stage()) {
    norm_ = load_norm(builder.at(trunk + settings.names.norm), settings.norm);
    norm_op_ = builder.bind_norm(settings.width);
  }
  if (const int streams = settings.streams; streams > 1) {
    mix_ = builder.bind_stream_mix(settings.width);
    copying_weights_ = builder.load(std::vector<float>(streams, 1));
    averaging_weights_ = builder.load(std::vector<float>(streams, 1.0F / streams));
  }
}

// A tied matrix may be stored under either name, or under both. If the two copies differ, each is
// used as it is, as in transformers. Ranks divide the table's columns and the head's rows.
void Decoder::load_embedding_and_head(const Builder& builder, const std::string& embedding_name) {
  const auto weight = [&](std::string_view name) {
    return builder.weight(name, {settings_.vocabulary, settings_.width}, Sharding::replicated());
  };
  const bool tied = settings_.tied_head;
  const bool only_head = tied && builder.has(kHead) && !builder.has(embedding_name);
  const WeightSource table = weight(only_head ? kHead : embedding_name);

  const Peer peer = builder.mesh().in_attention_group();
  if (settings_.vocabulary < peer.peers) {
    throw StartupError("--tp-size is more than the model's {} tokens", settings_.vocabulary);
  }
  const Sharding by_columns = Sharding::by_inputs(input_unit(table, peer));
  embedded_unit_ = static_cast<int>(by_columns.unit);
  embedded_columns_ = peer.portion(settings_.width, embedded_unit_);
  scored_tokens_ = peer.portion(settings_.vocabulary);

  std::shared_ptr<const Matrix> embedding;
  const bool has_draft_head = is_last_stage() && builder.outline().lookahead > 0;
  if (stage_.index == 0 || has_draft_head) {
    embedding = builder.load(MatrixSpec{{shard(table, by_columns, peer)}});
    embed_tokens_ = builder.bind_embedding({embedding, settings_.embedding_scale});
  }
  if (!is_last_stage()) {
    return;
  }
  const bool shared =
      tied && (only_head || !builder.has(kHead) || have_equal_bytes(table, weight(kHead)));
  const auto load_head = [&] {
    return builder.load(
        MatrixSpec{{shard(shared ? table : weight(kHead), Sharding::by_outputs(), peer)}});
  };
  lm_head_ = builder.bind_linear(
      {
          .matrix = shared && embedding && peer.peers == 1 ? embedding : load_head(),
          .max_rows = builder.limits().logit_rows,
      },
      format("lm_head {} -> {}", settings_.width, scored_tokens_.count));
}

void Decoder::adapt_ends(const Builder& builder) {
  const int width = settings_.width;
  const int vocabulary = settings_.vocabulary;
  embedding_site_ = builder.adapt({{.module = settings_.names.embedding,
                                    .inputs = vocabulary,
                                    .module_outputs = width,
                                    .outputs = width,
                                    .scale = settings_.embedding_scale,
                                    .own_outputs = embed_tokens_ ? embedded_columns_ : Portion{}}},
                                  {.kind = LowRankSite::Kind::kTable});
  const Projection head{.module = "lm_head",
                        .inputs = width,
                        .module_outputs = vocabulary,
                        .outputs = vocabulary,
                        .own_outputs = lm_head_ ? scored_tokens_ : Portion{}};
  adapted_head_ = {builder, {head}};
}

Tensor Decoder::embed(Step& step, const std::optional<LowRankSite>& site) const {
  const Tensor embedded = step.floats(settings_.width);
  const Tensor own = embedded.column_range(embedded_columns_.first, embedded_columns_.count);
  step.run(*embed_tokens_, step.batch().tokens, own);
  if (site) {
    step.adapt({*site, Tensor::dense(step.batch().tokens, DType::kI32, own.rows, 1), own});
  }
  step.all_gather(embedded, embedded_unit_);
  return embedded;
}

Tensor Decoder::open_stream(Step& step, Tensor tapped) const {
  if (stage_.index > 0) {
    const Tensor stream = step.floats(settings_.streams * settings_.width);
    const auto earlier =
        static_cast<int>(std::ranges::lower_bound(taps_, own_layers_.first) - taps_.begin());
    pass_on(step, stage_.index - 1, stream, tapped.row_range(0, earlier * stream.rows));
    for (int tap = 0; tap < earlier; ++tap) {
      step.show(taps_[tap], tapped.row_range(tap * stream.rows, stream.rows));
    }
    return stream;
  }
  const Tensor embedded = embed(step, embedding_site_);
  step.insert_images(0, embedded);
  return mix_ ? mix_streams(step, copying_weights_, embedded, settings_.streams) : embedded;
}

// Both stages call this. A selection names cache rows, which are the same in every stage.
void Decoder::pass_on(Step& step, int from_stage, Tensor stream, Tensor tapped) const {
  Comm* pipeline = step.comm(step.mesh().pipeline());
  if (pipeline == nullptr) {
    return;
  }
  const Portion next{from_stage + 1, 1};
  relay(*pipeline, stage_, from_stage, next, stream);
  if (tapped.rows > 0) {
    relay(*pipeline, stage_, from_stage, next, tapped);
  }
  if (selection_.columns > 0) {
    relay(*pipeline, stage_, from_stage, next, step.own_rows(selection_).row_range(0, stream.rows));
  }
}

// The observer is on the last stage, so the others keep what it wants to see.
void Decoder::show(Step& step, int layer, Tensor rows, Tensor tapped) const {
  if (const auto tap = std::ranges::find(taps_, layer); tap != taps_.end()) {
    step.copy(rows, tapped.row_range(static_cast<int>(tap - taps_.begin()) * rows.rows, rows.rows));
  }
  step.show(layer, rows);
}

Tensor Decoder::forward(Step& step) const {
  const int tapped_rows = static_cast<int>(taps_.size()) * step.batch().shape.tokens;
  const Tensor tapped = step.arena().allocate(DType::kF32, tapped_rows, settings_.width);
  Residual stream(step, open_stream(step, tapped));
  for (int layer = own_layers_.first; layer < own_layers_.end(); ++layer) {
    show(step, layer, stream.rows(), tapped);
    layers_[layer - own_layers_.first]->forward(step, stream);
    step.insert_images(layer + 1, stream.rows());
  }
  if (!is_last_stage()) {
    pass_on(step, stage_.index, stream.rows(), tapped);
    return stream.rows().column_range(0, settings_.width);  // of which only the shape counts
  }
  const Tensor hidden =
      mix_ ? mix_streams(step, averaging_weights_, stream.rows(), 1) : stream.rows();
  step.show(settings_.layers, hidden);
  return hidden;
}

// All tokens share the weights, which are only read.
Tensor Decoder::mix_streams(Step& step, const float* weights, Tensor rows,
                            int output_streams) const {
  const StreamMixArguments arguments{
      .weights = {const_cast<float*>(weights), DType::kF32, rows.rows, settings_.streams, 0},
      .streams = rows,
      .output = step.floats(output_streams * settings_.width),
  };
  step.run(*mix_, arguments);
  return arguments.output;
}

void Decoder::head(Step& step, Tensor hidden, Tensor logits) const {
  project(step, {hidden, norm_}, logits, adapted_head_);
}

void Decoder::project(Step& step, const Normed& input, Tensor logits,
                      const AdaptedProduct& adapted) const {
  const Tensor own = logits.column_range(scored_tokens_.first, scored_tokens_.count);
  adapted.run(step, *lm_head_, {.input = input.rows, .norm = input.norm, .output = own},
              step.head_tokens());
  step.all_gather(logits, /*unit=*/1);
  if (settings_.logit_cap > 0) {
    step.soft_cap(logits, settings_.logit_cap);
  }
}

void Decoder::last_states(Step& step, Tensor hidden, Tensor states) const {
  step.run(*norm_op_, norm_, hidden, states, /*accumulate=*/false);
}

}  // namespace sapwood
