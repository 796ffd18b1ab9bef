#include "layers/attention.h"

#include "base/check.h"

namespace sapwood {
namespace {

AttentionSpec load_spec(const Builder& builder, const AttentionSettings& settings) {
  const auto head_norm = [&](std::string_view module) {
    return settings.head_norm ? load_norm(builder.at(module), *settings.head_norm) : Norm{};
  };
  const auto load_sinks = [&] {
    return builder.load(
        builder.weight("sinks", {settings.query_heads}, Sharding::by_outputs()).to_floats());
  };
  return {
      .query_heads = settings.query_heads,
      .kv_heads = settings.kv_heads,
      .head_size = settings.head_size,
      .rotary_size = settings.rope ? settings.rope->rotary_size() : 0,
      .scale = settings.scale,
      .soft_cap = settings.soft_cap,
      // A window that no sequence outgrows hides nothing.
      .window = settings.window < builder.limits().context_tokens ? settings.window : 0,
      .query_norm = head_norm("q_norm"),
      .key_norm = head_norm("k_norm"),
      .sinks = settings.sinks ? load_sinks() : nullptr,
  };
}

}  // namespace

Attention::Attention(const Builder& builder, const AttentionSettings& settings)
    : qkv_proj_(builder,
                {.modules = settings.qkv_modules,
                 .inputs = settings.width,
                 .outputs = {settings.query_width(), settings.kv_width(), settings.kv_width()},
                 .sharding = Sharding::by_outputs(settings.head_size),
                 .bias = settings.qkv_bias}),
      o_proj_(builder, {.modules = {"o_proj"},
                        .inputs = settings.query_width(),
                        .outputs = {settings.width},
                        .sharding = Sharding::by_inputs(settings.head_size),
                        .bias = settings.output_bias}),
      query_width_(settings.query_width()),
      rotary_(settings.rope ? builder.bind_rotary(settings.rope->spec) : RotaryId()) {
  const AttentionSpec spec = load_spec(builder, settings);
  op_ = builder.bind_attention(spec);

  group_ = builder.cache_group(spec.window > 0 ? Retention{Retention::Kind::kWindow, spec.window}
                                               : Retention{});
  const std::vector<Plane> planes = op_->planes();
  SAPWOOD_CHECK(planes.size() == 2);
  keys_ = builder.claim(group_, planes[0]);
  values_ = builder.claim(group_, planes[1]);
}

PendingProduct Attention::operator()(Step& step, const Normed& input) const {
  const AttentionArguments arguments{
      .batch = step.batch(),
      .group = group_,
      .keys = step.plane(keys_),
      .values = step.plane(values_),
      .angles = rotary_.valid() ? step.angles(rotary_) : Tensor{},
      .qkv = qkv_proj_(step, input),
      .output = step.activations(query_width_),
  };
  step.run(*op_, arguments);
  return o_proj_.deferred(arguments.output);
}

}  // namespace sapwood
