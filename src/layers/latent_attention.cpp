#include "layers/latent_attention.h"

#include <utility>

#include "base/strings.h"
#include "layers/mixed_formats.h"
#include "layers/rearrange.h"

namespace sapwood {
namespace {

constexpr float kIndexKeyEpsilon = 1e-6F;
constexpr int kRowAlignment = 8;  // elements, so that every row of a product starts at 16 bytes

// Where a scheme quantizes only weights, a back end may still round the inputs to 8 bits. Latent
// attention chains twice as many products as plain attention, and their errors add up. So its
// small ones ask for bfloat16 inputs, which costs little time.
MatrixSpec with_precise_inputs(MatrixSpec spec) {
  for (WeightSource& part : spec.parts) {
    if (part.quantized && part.quantized->format.inputs.element == Element::kNone) {
      QuantizedWeight weight = *part.quantized;
      weight.format.inputs.element = Element::kBF16;
      part.quantized = std::make_shared<const QuantizedWeight>(std::move(weight));
    }
  }
  return spec;
}

}  // namespace

class LatentAttention::Stack {
 public:
  explicit Stack(int inputs) : inputs_(inputs) {}

  // Appends some rows of the projection that `module` stores.
  Columns add(const Builder& module, int outputs, const RowOrder& order, Sharding sharding,
              bool bias = false) {
    const Columns columns = add(order.pick(module.weight("weight", {outputs, inputs_}, sharding)));
    if (bias) {
      const std::vector<float> values =
          order.pick(module.weight("bias", {outputs}, sharding)).to_floats();
      bias_.resize(columns.first);
      bias_.insert(bias_.end(), values.begin(), values.end());
    }
    return columns;
  }

  // The same for a module that all ranks have whole, which it also offers to adapters.
  Columns add_whole(const Builder& builder, const std::string& module, const RowOrder& order,
                    bool bias = false) {
    offer({listed_projection(module, inputs_, order.rows())});
    return add(builder.at(module), static_cast<int>(order.rows().size()), order,
               Sharding::replicated(), bias);
  }

  // Tells adapters of the columns that are added next.
  void offer(const std::vector<Projection>& parts) {
    projections_.insert(projections_.end(), parts.begin(), parts.end());
  }

  Columns add(WeightSource part) {
    const Columns columns{matrix_.rows(), static_cast<int>(part.rows())};
    matrix_.parts.push_back(std::move(part));
    return columns;
  }

  void keep_inputs_precise() { matrix_ = with_precise_inputs(std::move(matrix_)); }

  Product bind(const Builder& builder, std::string_view label) {
    const int outputs = matrix_.rows();
    bias_.resize(bias_.empty() ? 0 : outputs);
    const LinearSpec spec{.matrix = builder.load(matrix_),
                          .bias = bias_.empty() ? nullptr : builder.load(bias_),
                          .max_rows = builder.limits().step_tokens};
    return {builder.bind_linear(spec, format("{} {} -> {}", label, inputs_, outputs)),
            outputs,
            {builder, std::move(projections_)}};
  }

 private:
  int inputs_;
  MatrixSpec matrix_;
  std::vector<float> bias_;
  std::vector<Projection> projections_;
};

Tensor LatentAttention::Product::operator()(Step& step, const Normed& input, bool as_floats) const {
  const int padded = round_up(outputs, kRowAlignment);
  const Tensor output =
      (as_floats ? step.floats(padded) : step.activations(padded)).column_range(0, outputs);
  adapted.run(step, *op, {.input = input.rows, .norm = input.norm, .output = output});
  return output;
}

LatentAttention::LatentAttention(const Builder& builder, LatentAttentionSettings settings)
    : settings_(std::move(settings)),
      heads_(heads_per_rank(settings_.heads, "attention heads", builder.mesh())),
      rotary_(settings_.rope ? builder.bind_rotary(settings_.rope->spec) : RotaryId()),
      group_(builder.cache_group(Retention{})),
      o_proj_(builder, {.modules = {"o_proj"},
                        .inputs = settings_.heads * settings_.value_size,
                        .outputs = {settings_.width},
                        .sharding = Sharding::by_inputs(settings_.value_size),
                        .bias = settings_.bias}) {
  std::optional<IndexerSettings>& indexer = settings_.indexer;
  // A budget that no sequence outgrows leaves nothing out.
  if (indexer && !indexer->sparsity.leaves_out(builder.limits().context_tokens - 1)) {
    excuse_indexer(builder, settings_);
    indexer.reset();
  }
  Stack down(settings_.width);
  Stack up(settings_.query_rank);
  load_queries(builder, down, up);
  load_cache(builder, down);
  if (indexer) {
    selection_ = builder.selection(indexer->sparsity.most_attended(), indexer->shared);
    if (!indexer->shared) {
      load_indexer(builder, *indexer, down, up);
    }
  }
  down.keep_inputs_precise();
  down_ = down.bind(builder, "latent projections");
  if (settings_.query_rank > 0) {
    up_ = up.bind(builder, "query projections");
  }
  load_head_products(builder);
  head_sites_ = {builder, settings_};
}

// The content parts of all heads come first, and then their rotary parts.
void LatentAttention::load_queries(const Builder& builder, Stack& down, Stack& up) {
  const int rank = settings_.query_rank;
  if (rank > 0) {
    low_rank_queries_ =
        down.add_whole(builder, "q_a_proj", RowOrder().append(0, rank), settings_.bias);
    query_norm_ = load_norm(builder.at("q_a_layernorm"), {rank, settings_.epsilon});
  }
  const int head_size = settings_.content_size + settings_.rotary_size();
  RowOrder order;
  for (int head = 0; head < heads_; ++head) {
    order.append(head * head_size, settings_.content_size);
  }
  for (int head = 0; head < heads_; ++head) {
    order.append_rotary(head * head_size + settings_.content_size, settings_.rotary_size(),
                        settings_.interleaved);
  }
  Stack& stack = rank > 0 ? up : down;
  stack.offer(query_projections(builder, settings_));
  const Columns all =
      stack.add(builder.at(rank > 0 ? "q_b_proj" : "q_proj"), settings_.heads * head_size, order,
                Sharding::by_outputs(head_size));
  content_queries_ = {all.first, heads_ * settings_.content_size};
  rotary_queries_ = {all.first + content_queries_.count, all.count - content_queries_.count};
}

void LatentAttention::load_cache(const Builder& builder, Stack& down) {
  if (builder.mesh().context_ranks > 1) {
    stripes_.emplace(builder, heads_);
  }
  const LatentAttentionSpec spec{
      .heads = stripes_ ? stripes_->all_heads() : heads_,
      .latent_size = settings_.latent_size,
      .rotary_size = settings_.rotary_size(),
      .scale = settings_.scale,
      .latent_norm =
          load_norm(builder.at("kv_a_layernorm"), {settings_.latent_size, settings_.epsilon}),
      .sparsity = settings_.indexer ? settings_.indexer->sparsity : Sparsity{},
      .stripe = stripes_ ? stripes_->own() : Stripe{},
  };
  RowOrder order;
  order.append(0, spec.latent_size)
      .append_rotary(spec.latent_size, spec.rotary_size, settings_.interleaved);
  rows_ = down.add_whole(builder, "kv_a_proj_with_mqa", order, settings_.bias);
  op_ = builder.bind_latent_attention(spec);
  plane_ = builder.claim(group_, op_->plane(), /*heads=*/1,
                         stripes_ ? PageCuts{stripes_->cut()} : PageCuts{});
}

// The model scales scores by positive constants. They change no choice, and are left out.
void LatentAttention::load_indexer(const Builder& layer, const IndexerSettings& indexer,
                                   Stack& down, Stack& up) {
  const Builder builder = layer.at("indexer");
  const int size = indexer.head_size;
  const int rotary_size = settings_.rotary_size();
  const Sharding whole = Sharding::replicated();
  const auto order_of = [&](int heads) {
    RowOrder order;
    for (int head = 0; head < heads; ++head) {
      order.append_rotary(head * size, rotary_size, indexer.interleaved)
          .append(head * size + rotary_size, size - rotary_size);
    }
    return order;
  };
  const auto key_vector = [&](std::string_view name) {
    return builder.load(order_of(1).pick(builder.weight(name, {size}, whole)).to_floats());
  };
  IndexerSpec spec{.heads = indexer.heads,
                   .head_size = size,
                   .rotary_size = rotary_size,
                   .sparsity = indexer.sparsity,
                   .key_norm = {key_vector("k_norm.weight"), kIndexKeyEpsilon},
                   .key_bias = key_vector("k_norm.bias")};
  indexer_.queries = up.add_whole(layer, "indexer.wq_b", order_of(spec.heads));
  indexer_.keys = down.add_whole(layer, "indexer.wk", order_of(1));
  if (spec.pools()) {
    down.offer({{"indexer.index_kpool_compress_gate", settings_.width, size, size}});
    indexer_.gates =
        down.add(builder.weight("index_kpool_compress_gate", {size, settings_.width}, whole));
    spec.pool_bias = builder.load(
        builder.weight("index_kpool_compress_ape", {spec.sparsity.pool_tokens, size}, whole)
            .to_floats());
  }
  down.offer({{"indexer.weights_proj", settings_.width, spec.heads, spec.heads}});
  indexer_.weights =
      down.add(builder.weight("weights_proj.weight", {spec.heads, settings_.width}, whole));
  indexer_.op = builder.bind_indexer(spec);
  // The keys of pools belong to no one position, so a tree's path cannot move them.
  const std::vector<Plane> planes = indexer_.op->planes();
  indexer_.key_plane = builder.claim(group_, planes.front(), /*heads=*/spec.pools() ? 0 : 1);
  if (spec.pools()) {
    indexer_.member_plane = builder.claim(group_, planes.back(), /*heads=*/1);
  }
}

// For each head, kv_b_proj makes a key and a value of a latent. Its key rows are applied to the
// query instead, transposed, and its value rows to the attended latent.
void LatentAttention::load_head_products(const Builder& builder) {
  const int head_rows = settings_.content_size + settings_.value_size;
  const auto stack = [&](std::string_view name, int rows, int columns) {
    const WeightSource own = builder.weight(name, {int64_t{settings_.heads} * rows, columns},
                                            Sharding::by_outputs(rows));
    std::vector<WeightSource> heads(heads_);
    for (int head = 0; head < heads_; ++head) {
      heads[head] = slice(own, int64_t{head} * rows, rows);
    }
    return heads;
  };
  MatrixSpec keys;
  MatrixSpec values;
  if (builder.has("k_b_proj.weight")) {  // GGUF files hold the two as they are used
    keys.parts = stack("k_b_proj.weight", settings_.latent_size, settings_.content_size);
    values.parts = stack("v_b_proj.weight", settings_.value_size, settings_.latent_size);
  } else {
    // Heads that start within a block of scales would otherwise transpose to different formats.
    const MatrixSpec heads = unified({stack("kv_b_proj.weight", head_rows, settings_.latent_size)});
    for (const WeightSource& head : heads.parts) {
      keys.parts.push_back(transposed(slice(head, 0, settings_.content_size)));
      values.parts.push_back(slice(head, settings_.content_size, settings_.value_size));
    }
  }
  absorb_ = builder.bind_head_product(keys, "kv_b_proj keys");
  expand_ = builder.bind_head_product(with_precise_inputs(std::move(values)), "kv_b_proj values");
}

PendingProduct LatentAttention::operator()(Step& step, const Normed& input) const {
  const Batch& batch = step.batch();
  const Tensor angles = rotary_.valid() ? step.angles(rotary_) : Tensor{};
  const bool low_rank = up_.op != nullptr;
  const Tensor down = down_(step, input, /*as_floats=*/low_rank);
  const Tensor up =
      low_rank ? up_(step, {low_rank_queries_.of(down), query_norm_}, /*as_floats=*/false) : down;
  const Tensor rotary_queries =
      stripes_ ? stripes_->gather(step, rotary_queries_.of(up)) : rotary_queries_.of(up);
  const PlaneView plane = step.plane(plane_);
  step.run(*op_,
           LatentCacheArguments{batch, group_, plane, angles, rows_.of(down), rotary_queries});
  if (indexer_.op) {
    select(step, down, up, angles);
  }
  const Tensor latents = step.activations(heads_ * settings_.latent_size);
  const Tensor values = step.activations(heads_ * settings_.value_size);
  head_sites_.absorb(step, *absorb_, content_queries_.of(up), latents);
  attend(step, {batch, group_, plane, step.own_rows(selection_), rotary_queries, latents});
  head_sites_.expand(step, *expand_, latents, values);
  return o_proj_.deferred(values);
}

void LatentAttention::select(Step& step, Tensor down, Tensor up, Tensor angles) const {
  const bool pools = indexer_.member_plane.valid();
  const PlaneView keys = step.plane(indexer_.key_plane);
  const PlaneView members = pools ? step.plane(indexer_.member_plane) : PlaneView{};
  step.run(*indexer_.op, IndexerArguments{.batch = step.batch(),
                                          .group = group_,
                                          .key_plane = keys,
                                          .member_plane = members,
                                          .angles = angles,
                                          .keys = indexer_.keys.of(down),
                                          .gates = indexer_.gates.of(down),
                                          .weights = indexer_.weights.of(down),
                                          .queries = indexer_.queries.of(up),
                                          .selection = step.own_rows(selection_)});
  if (pools && step.batch().skipped != nullptr) {
    step.defer([this, keys, members](const Batch& kept) {
      indexer_.op->run(IndexPoolArguments{kept, group_, keys, members});
    });
  }
}

void LatentAttention::attend(Step& step, LatentAttentionArguments arguments) const {
  if (!stripes_) {
    step.run(*op_, arguments);
    return;
  }
  const Tensor own = arguments.latents;
  arguments.latents = stripes_->gather(step, own);
  arguments.log_totals = step.floats(stripes_->all_heads());
  step.run(*op_, arguments);
  stripes_->merge(step, {arguments.latents, arguments.log_totals}, own);
}

}  // namespace sapwood
