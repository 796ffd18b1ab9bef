#include "layers/attention.h"

#include "base/check.h"
#include "base/error.h"
#include "layers/cache_scales.h"

namespace sapwood {
namespace {

// With this rank's heads.
AttentionSettings own_heads(AttentionSettings settings, const Mesh& mesh) {
  settings.query_heads = heads_per_rank(settings.query_heads, "attention heads", mesh);
  settings.kv_heads = kv_heads_per_rank(settings.kv_heads, mesh);
  return settings;
}

// With fewer sets of heads than ranks, neighbours cache the same one.
PageCuts cut_by_heads(int sets, Peer peer) {
  return {{.peer = {peer.portion(sets).first, sets}}};
}

std::optional<Stripes> bind_stripes(const Builder& builder, const AttentionSettings& settings) {
  const Mesh& mesh = builder.mesh();
  if (mesh.context_ranks == 1) {
    return std::nullopt;
  }
  if (const int ranks = settings.kv_heads * mesh.context_ranks;
      mesh.attention_ranks() % ranks != 0) {
    if (builder.is_draft()) {
      return std::nullopt;  // its heads are divided as they would be without stripes
    }
    throw StartupError(
        "--dcp-size {} divides the positions of each of the model's {} key-value heads, so "
        "--tp-size must be a multiple of {}",
        mesh.context_ranks, settings.kv_heads, ranks * mesh.attention_groups);
  }
  if (settings.rope && settings.rope->spec.chunks) {
    throw StartupError("--dcp-size above 1 is not supported with dual-chunk attention");
  }
  return Stripes(builder, own_heads(settings, mesh).query_heads);
}

// Of the heads that this rank attends for. A sink counts once, in the first stripe.
const float* load_sinks(const Builder& builder, const AttentionSettings& settings, Stripe stripe) {
  if (!settings.sinks || stripe.index > 0) {
    return nullptr;
  }
  const std::vector<float> all =
      builder.weight("sinks", {settings.query_heads}, Sharding::replicated()).to_floats();
  const Portion own = builder.mesh().in_attention_group().portion(settings.query_heads);
  return builder.load(std::span(all).subspan(own.first, own.count * stripe.ranks));
}

AttentionSpec load_spec(const Builder& builder, const AttentionSettings& settings, Stripe stripe) {
  const AttentionSettings own = own_heads(settings, builder.mesh());
  const auto head_norm = [&](std::string_view module) {
    return settings.head_norm ? load_norm(builder.at(module), *settings.head_norm) : Norm{};
  };
  const CacheScales scales = find_cache_scales(builder, settings.kv_heads);
  return {
      .query_heads = own.query_heads * stripe.ranks,
      .kv_heads = own.kv_heads,
      .head_size = settings.head_size,
      .rotary_size = settings.rope ? settings.rope->rotary_size() : 0,
      .scale = settings.scale,
      .soft_cap = settings.soft_cap,
      // A window that no sequence outgrows hides nothing.
      .window = settings.window < builder.limits().context_tokens ? settings.window : 0,
      .query_norm = head_norm("q_norm"),
      .key_norm = head_norm("k_norm"),
      .sinks = load_sinks(builder, settings, stripe),
      .chunks = settings.rope ? settings.rope->spec.chunks : DualChunk{},
      .key_scale = scales.keys,
      .value_scale = scales.values,
      .stripe = stripe,
  };
}

// To queries, keys, values, and then the gates if there are any.
Linear load_projections(const Builder& builder, const AttentionSettings& settings) {
  const int queries = settings.query_width();
  const int keys = settings.kv_width();
  if (settings.output_gate) {
    const Sharding by_heads = Sharding::by_outputs(settings.head_size);
    const StackedModules stored = {{{"q_proj", {queries, queries}, settings.query_heads},
                                    {"k_proj", {keys}, 1, by_heads},
                                    {"v_proj", {keys}, 1, by_heads}},
                                   {0, 2, 3, 1}};
    return {builder, stored, settings.width, settings.qkv_bias};
  }
  return {builder,
          {.modules = settings.qkv_modules,
           .inputs = settings.input_width > 0 ? settings.input_width : settings.width,
           .outputs = {queries, keys, keys},
           .sharding = Sharding::by_outputs(settings.head_size),
           .bias = settings.qkv_bias}};
}

}  // namespace

Attention::Attention(const Builder& builder, const AttentionSettings& settings)
    : Attention(builder, settings, own_heads(settings, builder.mesh())) {}

Attention::Attention(const Builder& builder, const AttentionSettings& settings,
                     const AttentionSettings& own)
    : qkv_proj_(load_projections(builder, settings)),
      o_proj_(builder, {.modules = {"o_proj"},
                        .inputs = settings.query_width(),
                        .outputs = {settings.width},
                        .sharding = Sharding::by_inputs(settings.head_size),
                        .bias = settings.output_bias}),
      stripes_(bind_stripes(builder, settings)),
      query_width_(own.query_width()),
      qkv_width_(own.query_width() + 2 * own.kv_width()),
      rotary_(settings.rope
                  ? builder.bind_rotary(settings.rope->spec_for(builder.limits().context_tokens))
                  : RotaryId()) {
  const AttentionSpec spec = load_spec(builder, settings, stripes_ ? stripes_->own() : Stripe{});
  op_ = builder.bind_attention(spec);
  if (settings.output_gate) {
    gate_ = builder.bind_output_gate({.group_size = settings.head_size});
  } else if (!stripes_) {
    o_proj_.take_only_from(*op_);
  }

  group_ = builder.cache_group(spec.window > 0 ? Retention{Retention::Kind::kWindow, spec.window}
                                               : Retention{});
  const std::vector<Plane> planes = op_->planes();
  SAPWOOD_CHECK(planes.size() == 2);
  PageCuts cuts = cut_by_heads(settings.kv_heads / own.kv_heads, builder.peer());
  if (stripes_) {
    cuts.push_back(stripes_->cut());  // of its only head
  }
  keys_ = builder.claim(group_, planes[0], spec.kv_heads, cuts);
  values_ = builder.claim(group_, planes[1], spec.kv_heads, cuts);
}

PendingProduct Attention::operator()(Step& step, const Normed& input) const {
  const Tensor projected = qkv_proj_(step, input);
  const AttentionArguments arguments{
      .batch = step.batch(),
      .group = group_,
      .keys = step.plane(keys_),
      .values = step.plane(values_),
      .angles = rotary_.valid() ? step.angles(rotary_) : Tensor{},
      .qkv = projected.column_range(0, qkv_width_),
      .output = step.activations(query_width_),
  };
  stripes_ ? attend_in_stripes(step, arguments) : step.run(*op_, arguments);
  if (gate_) {
    step.run(*gate_, arguments.output, projected.column_range(qkv_width_, query_width_));
  }
  return o_proj_.deferred(arguments.output);
}

// The ranks have the same key-value head, so only their queries travel.
void Attention::attend_in_stripes(Step& step, AttentionArguments arguments) const {
  const Tensor output = arguments.output;
  const Tensor key_and_value = arguments.qkv.column_range(query_width_, qkv_width_ - query_width_);
  arguments.qkv =
      stripes_->gather(step, arguments.qkv.column_range(0, query_width_), key_and_value);
  arguments.output = step.activations(query_width_ * stripes_->own().ranks);
  arguments.log_totals = step.floats(stripes_->all_heads());
  step.run(*op_, arguments);
  stripes_->merge(step, {arguments.output, arguments.log_totals}, output);
}

}  // namespace sapwood
