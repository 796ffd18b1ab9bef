#include "layers/expert_weights.h"

#include <algorithm>

#include "base/error.h"
#include "format/weight_views.h"
#include "layers/adapted_experts.h"
#include "layers/mixed_experts.h"

namespace sapwood {
namespace {

ExpertWeights find_apart(const Builder& builder, const MoeSettings& settings, int inner_width) {
  const auto projection = [&](const std::string& module) {
    return builder.at(module).weight("weight", {inner_width, settings.width},
                                     Sharding::replicated());
  };
  ExpertWeights expert;
  if (settings.activation.gated()) {
    expert.projections.push_back(projection(settings.names.gate));
  }
  expert.projections.push_back(projection(settings.names.up));
  expert.down = builder.at(settings.names.down)
                    .weight("weight", {settings.width, inner_width}, Sharding::replicated());
  return expert;
}

std::vector<ExpertWeights> find_stacked(const Builder& builder, const MoeSettings& settings) {
  const int count = settings.route.experts;
  // Each part of each expert.
  const auto find = [&](std::string_view name, int64_t outputs, int64_t inputs, int parts) {
    const Shape shape = {count, parts * outputs, inputs};
    if (settings.biased_and_transposed) {
      return builder.transposed_experts(name, shape, parts);
    }
    const WeightSource whole = builder.weight(name, shape, Sharding::replicated());
    std::vector<WeightSource> matrices(count * parts);
    for (int index = 0; index < count * parts; ++index) {
      matrices[index] = cut_rows(whole, index * outputs, outputs);
    }
    return matrices;
  };
  const int parts = settings.activation.projections();
  const auto projections =
      find(parts == 2 ? "gate_up_proj" : "up_proj", settings.inner_width, settings.width, parts);
  const auto downs = find("down_proj", settings.width, settings.inner_width, 1);

  std::vector<ExpertWeights> experts(count);
  for (int expert = 0; expert < count; ++expert) {
    const auto first = projections.begin() + expert * parts;
    experts[expert] = {{first, first + parts}, downs[expert]};
  }
  return experts;
}

std::vector<ExpertWeights> find_routed(const Builder& builder, const MoeSettings& settings) {
  if (settings.biased_and_transposed || builder.has("down_proj")) {
    return find_stacked(builder, settings);
  }
  std::vector<ExpertWeights> experts(settings.route.experts);
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    experts[expert] =
        find_apart(builder.at(std::to_string(expert)), settings, settings.inner_width);
  }
  return experts;
}

ExpertWeights part_of(const ExpertWeights& whole, int part, int64_t inner_width) {
  ExpertWeights expert{.down = cut(whole.down, {.rows = whole.down.rows(),
                                                .first_column = part * inner_width,
                                                .columns = inner_width})};
  for (const WeightSource& projection : whole.projections) {
    expert.projections.push_back(cut_rows(projection, part * inner_width, inner_width));
  }
  return expert;
}

bool has_inner_order(const ExpertWeights& expert) {
  return expert.down.quantized && !expert.down.quantized->input_order.empty();
}

// The same expert, with its inner columns numbered as `down` stores them.
void adopt_inner_order(ExpertWeights& expert) {
  for (WeightSource& projection : expert.projections) {
    projection = pick(projection, expert.down.quantized->input_order);
  }
  expert.down = in_stored_order(expert.down);
}

// An adapter's factors count the inner columns as the checkpoint does.
ExpertWeights shard_inner(ExpertWeights expert, int unit, Peer peer, bool is_adapted) {
  if (peer.peers > 1 && has_inner_order(expert) && !is_adapted) {
    adopt_inner_order(expert);
  }
  for (WeightSource& projection : expert.projections) {
    projection = shard(projection, Sharding::by_outputs(unit), peer);
  }
  expert.down = shard(expert.down, Sharding::by_inputs(unit), peer);
  return expert;
}

// The shared expert as narrow ones, or none if it cannot run with the routed ones.
std::vector<ExpertWeights> parts_like(const ExpertWeights& routed, const ExpertWeights& shared,
                                      const MoeSettings& settings) {
  if (has_inner_order(shared) && shared.down.columns() != settings.inner_width) {
    return {};
  }
  std::vector<ExpertWeights> parts(settings.shared_parts());
  for (int part = 0; part < settings.shared_parts(); ++part) {
    parts[part] = part_of(shared, part, settings.inner_width);
    if (!formats_agree(parts[part], routed)) {
      return {};
    }
  }
  return parts;
}

Element input_code_of(const WeightSource& projection) {
  const Element code =
      projection.quantized ? projection.quantized->format.inputs.element : Element::kNone;
  return code == Element::kE4M3 || code == Element::kE2M1 ? code : Element::kNone;
}

}  // namespace

LayerExperts find_experts(const Builder& builder, const MoeSettings& settings) {
  const Mesh& mesh = builder.mesh();
  const std::vector<ExpertWeights> all = find_routed(builder.at("experts"), settings);
  if (std::ssize(all) < mesh.expert_groups) {
    throw StartupError("--ep-size {} is more than the model's {} experts", mesh.expert_groups,
                       all.size());
  }
  const int unit = input_unit(all.front().down, mesh.in_expert_group());
  LayerExperts own{.routed = mesh.among_expert_groups().portion(std::ssize(all)),
                   .inner = mesh.in_expert_group().portion(settings.inner_width, unit),
                   .input_code = input_code_of(all.front().projections.front())};
  for (int expert = own.routed.first; expert < own.routed.end(); ++expert) {
    own.together.push_back(
        shard_inner(all[expert], unit, mesh.in_expert_group(), adapts_routed_experts(builder)));
  }
  if (settings.shared_width > 0) {
    const ExpertWeights shared =
        find_apart(builder.at(settings.names.shared), settings, settings.shared_width);
    const bool stays_whole = mesh.is_divided() || adapts_routed_experts(builder) ||
                             adapts_shared_expert(builder, settings);
    const std::vector<ExpertWeights> parts =
        stays_whole ? std::vector<ExpertWeights>() : parts_like(all.front(), shared, settings);
    own.together.insert(own.together.end(), parts.begin(), parts.end());
    if (parts.empty()) {
      const Peer peer = builder.peer();
      const int shared_unit = input_unit(shared.down, peer);
      own.apart = {shard_inner(shared, shared_unit, peer, adapts_shared_expert(builder, settings))};
      own.shared_inner = peer.portion(settings.shared_width, shared_unit);
    }
  }
  return own;
}

const float* load_projection_bias(const Builder& builder, const MoeSettings& settings,
                                  Portion routed, Portion inner) {
  const int64_t columns = int64_t{2} * settings.inner_width;
  const std::vector<float> stored =
      builder
          .weight("experts.gate_up_proj_bias", {settings.route.experts, columns},
                  Sharding::replicated())
          .to_floats();
  std::vector<float> bias;
  for (int expert = routed.first; expert < routed.end(); ++expert) {
    for (int projection = 0; projection < 2; ++projection) {
      for (int64_t column = inner.first; column < inner.end(); ++column) {
        bias.push_back(stored[expert * columns + 2 * column + projection]);
      }
    }
  }
  return builder.load(bias);
}

const float* load_down_bias(const Builder& builder, const MoeSettings& settings, Portion routed) {
  if (builder.mesh().in_expert_group().index > 0) {
    return nullptr;  // the sum must have it once
  }
  const Shape shape = {settings.route.experts, settings.width};
  const WeightSource all = builder.weight("experts.down_proj_bias", shape, Sharding::replicated());
  return builder.load(slice(all, routed.first, routed.count).to_floats());
}

}  // namespace sapwood
