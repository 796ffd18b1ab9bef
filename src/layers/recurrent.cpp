#include "layers/recurrent.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "base/check.h"

namespace sapwood {

// Where a kind of sublayer keeps its weights, and how it gates its output.
struct Recurrent::Storage {
  static Storage of(const RecurrentSettings& settings);

  StackedModules projections;
  StackedModules filters;
  std::string norm;
  int norm_width = 0;  // of its stored scale, which is repeated as needed
  std::string output;
  OutputGateSpec gate;
};

Recurrent::Storage Recurrent::Storage::of(const RecurrentSettings& settings) {
  const RecurrenceSpec& spec = settings.spec;
  const int keys = spec.key_width();
  const int values = spec.value_width();
  const int heads = spec.value_heads;
  const int rounds = spec.key_heads;
  const StackedModules grouped = {{{"in_proj_qkvz", {keys, keys, values, values}, rounds},
                                   {"in_proj_ba", {heads, heads}, rounds}},
                                  {0, 1, 2, 3, 5, 4}};
  const StackedModules separate = {{{"in_proj_qkv", {keys, keys, values}},
                                    {"in_proj_z", {values}},
                                    {"in_proj_a", {heads}},
                                    {"in_proj_b", {heads}}}};
  switch (spec.rule) {
    case RecurrenceRule::kMamba2:
      return {.projections = {{{"in_proj", {values, values, keys, keys, heads}}}, {3, 2, 1, 0, 4}},
              .filters = {{{"conv1d", {values, keys, keys}}}, {2, 1, 0}},
              .norm = "norm",
              .norm_width = values,
              .output = "out_proj",
              .gate = {OutputGateSpec::Kind::kSiluFirst, values / spec.key_heads}};
    case RecurrenceRule::kGatedDelta:
      return {.projections = settings.grouped_by_key_head ? grouped : separate,
              .filters = {{{"conv1d", {keys, keys, values}}}},
              .norm = "norm",
              .norm_width = spec.value_size,
              .output = "out_proj",
              .gate = {OutputGateSpec::Kind::kSilu, spec.value_size}};
    case RecurrenceRule::kChannelDelta:
      return {.projections = {{{"q_proj", {keys}},
                               {"k_proj", {keys}},
                               {"v_proj", {values}},
                               {"g_a_proj", {spec.key_size}, 1, Sharding::replicated()},
                               {"f_a_proj", {spec.key_size}, 1, Sharding::replicated()},
                               {"b_proj", {heads}}}},
              .filters = {{{"q_conv1d", {keys}}, {"k_conv1d", {keys}}, {"v_conv1d", {values}}}},
              .norm = "o_norm",
              .norm_width = spec.value_size,
              .output = "o_proj",
              .gate = {OutputGateSpec::Kind::kSigmoid, spec.value_size}};
  }
  SAPWOOD_UNREACHABLE();
}

namespace {

// A prefill chunk ends wherever a snapshot is due, so they are at least a whole step apart.
constexpr int kLeastSnapshotTokens = 2048;

std::vector<float> read_vector(const Builder& builder, std::string_view name, int size) {
  return builder.weight(name, {size}, Sharding::by_outputs()).to_floats();
}

// A shorter filter gives its oldest inputs no weight.
const float* load_filter(const Builder& builder, const StackedModules& filters, int taps) {
  const std::vector<float> stored = concatenate(filters.find(builder, "weight", {1, taps}));
  const size_t channels = stored.size() / taps;
  std::vector<float> filter(RecurrenceSpec::kTaps * channels);
  for (size_t index = 0; index < stored.size(); ++index) {
    filter[(RecurrenceSpec::kTaps - taps + index % taps) * channels + index / taps] = stored[index];
  }
  return builder.load(filter);
}

RecurrenceSpec load_spec(const Builder& builder, const RecurrentSettings& settings,
                         const StackedModules& filters) {
  const RecurrenceSpec& whole = settings.spec;
  RecurrenceSpec spec = whole;
  spec.key_heads = heads_per_rank(whole.key_heads, "groups of recurrent heads", builder.mesh());
  spec.value_heads = whole.value_heads / builder.peer().peers;
  std::vector<float> rates = read_vector(builder, "A_log", whole.value_heads);
  std::ranges::transform(rates, rates.begin(), [](float log) { return std::exp(log); });
  spec.filter = load_filter(builder, filters, settings.taps);
  spec.filter_bias =
      builder.load(settings.filter_bias ? concatenate(filters.find(builder, "bias", {}))
                                        : std::vector<float>(spec.channels()));
  spec.rates = builder.load(rates);
  spec.step_bias = builder.load(read_vector(builder, "dt_bias", whole.step_width()));
  spec.skips = builder.load(spec.is_delta() ? std::vector<float>(spec.value_heads)
                                            : read_vector(builder, "D", whole.value_heads));
  return spec;
}

// A tail has the queries, keys and values of each of its tokens.
PageCuts cut_tails(const RecurrenceSpec& spec, Peer peer) {
  return {
      {peer, RecurrenceSpec::kTaps - 1, {spec.key_width(), spec.key_width(), spec.value_width()}}};
}

}  // namespace

Recurrent::Recurrent(const Builder& builder, const RecurrentSettings& settings)
    : Recurrent(builder, settings, Storage::of(settings)) {}

Recurrent::Recurrent(const Builder& builder, const RecurrentSettings& settings,
                     const Storage& storage)
    : spec_(load_spec(builder, settings, storage.filters)),
      in_proj_(builder, storage.projections, settings.width, settings.projection_bias),
      op_(builder.bind_recurrence(spec_)),
      out_proj_(builder, {.modules = {storage.output},
                          .inputs = settings.spec.value_width(),
                          .outputs = {settings.width},
                          .sharding = Sharding::by_inputs(spec_.value_size),
                          .bias = settings.projection_bias}),
      group_(builder.cache_group({Retention::Kind::kSnapshot,
                                  std::max(builder.limits().step_tokens, kLeastSnapshotTokens)})),
      tails_(builder.claim(group_, op_->planes()[0], 0, cut_tails(spec_, builder.peer()))),
      states_(builder.claim(group_, op_->planes()[1], 0, {{builder.peer()}})) {
  if (spec_.is_channelwise()) {
    const auto expansion = [&](const char* module, int outputs) {
      return Linear(builder, {.modules = {module},
                              .inputs = spec_.key_size,
                              .outputs = {outputs},
                              .sharding = Sharding::by_outputs(spec_.key_size)});
    };
    gate_proj_ = expansion("g_b_proj", settings.spec.value_width());
    step_proj_ = expansion("f_b_proj", settings.spec.step_width());
  }
  // A scale of one head is the same unit on every rank.
  std::vector<float> scale =
      builder.at(storage.norm)
          .weight("weight", {storage.norm_width}, Sharding::by_outputs(spec_.value_size))
          .to_floats();
  const auto stored = static_cast<int>(scale.size());
  scale.resize(spec_.value_width());
  for (int column = stored; column < spec_.value_width(); ++column) {
    scale[column] = scale[column - stored];
  }
  OutputGateSpec gate = storage.gate;
  gate.norm = {builder.load(scale), settings.epsilon};
  gate_ = builder.bind_output_gate(gate);
}

PendingProduct Recurrent::operator()(Step& step, const Normed& input) const {
  const Tensor projected = step.lasting([&] { return in_proj_(step, input); });
  int taken = 0;
  const auto take = [&](int columns) {
    taken += columns;
    return projected.column_range(taken - columns, columns);
  };
  const auto expand = [&](const std::optional<Linear>& expansion, int columns) {
    return expansion ? (*expansion)(step, {take(spec_.key_size)}) : take(columns);
  };
  const Tensor qkv = take(spec_.channels());
  const Tensor gates = expand(gate_proj_, spec_.value_width());
  const RecurrenceArguments arguments{
      .batch = step.batch(),
      .group = group_,
      .tails = step.plane(tails_),
      .states = step.plane(states_),
      .qkv = qkv,
      .steps = step.lasting([&] { return expand(step_proj_, spec_.step_width()); }),
      .strengths = take(spec_.is_delta() ? spec_.value_heads : 0),
      .output = step.activations(spec_.value_width()),
  };
  step.run(*op_, arguments);
  step.defer([this, all = arguments](const Batch& kept) {
    op_->run({kept, group_, all.tails, all.states, all.qkv, all.steps, all.strengths, all.output});
  });
  step.run(*gate_, arguments.output, gates);
  return out_proj_.deferred(arguments.output);
}

}  // namespace sapwood
