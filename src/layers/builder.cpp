#include "layers/builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/error.h"
#include "base/strings.h"
#include "format/weight_views.h"
#include "layers/mixed_experts.h"
#include "layers/mixed_formats.h"
#include "ops/open_experts.h"
#include "ops/parcels.h"

namespace sapwood {

Builder::Builder(Backend& backend, const Checkpoint& checkpoint, const BuildLimits& limits,
                 Assembly& assembly)
    : backend_(backend), checkpoint_(checkpoint), limits_(limits), assembly_(assembly) {}

Builder Builder::at(std::string_view child) const {
  Builder nested = *this;
  nested.prefix_.append(child).push_back('.');
  return nested;
}

Builder Builder::for_draft(const Checkpoint* checkpoint) const {
  Builder draft(backend_, checkpoint != nullptr ? *checkpoint : checkpoint_, limits_, assembly_);
  draft.plane_prefix_ = "draft ";
  return draft;
}

Builder Builder::adaptable() const {
  Builder layer = *this;
  if (assembly_.adaptation != nullptr && !is_draft()) {  // a draft only guesses
    layer.layer_start_ = std::min(prefix_.rfind("layers."), prefix_.size());
  }
  return layer;
}

Builder Builder::for_stage() const {
  Builder shared = *this;
  if (!std::exchange(shared.spans_stage_, true)) {
    // A Ferry has as many places for each rank as the longest slice has tokens.
    const int slice_tokens = ceil_div(limits_.step_tokens, mesh().attention_ranks());
    shared.limits_.step_tokens = slice_tokens * mesh().tensor_ranks;
  }
  return shared;
}

std::optional<LowRankSite> Builder::adapt(std::vector<Projection> parts,
                                          const LowRankSite& site) const {
  if (!layer_start_) {
    return std::nullopt;
  }
  for (Projection& part : parts) {
    part.module.insert(0, prefix_, *layer_start_);
    if (!part.stacked.module.empty()) {
      part.stacked.module.insert(0, prefix_, *layer_start_);
    }
  }
  return assembly_.adaptation->add(std::move(parts), site);
}

bool Builder::adapts(const std::string& experts) const {
  return layer_start_ && assembly_.adaptation->opts_in(experts);
}

bool Builder::has(std::string_view name) const {
  return checkpoint_.has(prefix_ + std::string(name));
}

WeightSource Builder::weight(std::string_view name, const Shape& shape, Sharding sharding) const {
  return shard(checkpoint_.weight(prefix_ + std::string(name), shape), sharding, peer());
}

std::vector<WeightSource> Builder::stacked_weights(std::string_view name,
                                                   std::span<const int> sizes,
                                                   const Shape& part_shape,
                                                   Sharding sharding) const {
  Shape shape = part_shape;
  shape.insert(shape.begin(), std::accumulate(sizes.begin(), sizes.end(), int64_t{0}));
  const WeightSource whole = weight(name, shape, Sharding::replicated());

  std::vector<WeightSource> parts;
  int64_t first = 0;
  for (const int size : sizes) {
    parts.push_back(shard(slice(whole, first, size), sharding, peer()));
    first += size;
  }
  return parts;
}

std::vector<int64_t> Builder::integers(std::string_view name, int64_t count) const {
  return checkpoint_.integers(prefix_ + std::string(name), count);
}

std::vector<WeightSource> Builder::transposed_experts(std::string_view name, const Shape& shape,
                                                      int parts) const {
  return checkpoint_.transposed_experts(prefix_ + std::string(name), shape, parts);
}

const float* Builder::load(std::span<const float> values) const {
  return backend_.load_floats(values);
}

std::shared_ptr<const Matrix> Builder::load(const MatrixSpec& spec) const {
  return load_mixed_matrix(backend_, spec);
}

std::unique_ptr<LinearOp> Builder::bind_linear(const LinearSpec& spec, std::string label) const {
  return labeled(bind_mixed_linear(backend_, spec), std::move(label));
}

std::unique_ptr<EmbeddingOp> Builder::bind_embedding(const EmbeddingSpec& spec) const {
  return labeled(backend_.bind_embedding(spec), "embedding");
}

std::unique_ptr<NormOp> Builder::bind_norm(int width) const {
  return labeled(backend_.bind_norm(width), format("norm {}", width));
}

std::unique_ptr<AttentionOp> Builder::bind_attention(const AttentionSpec& spec) const {
  const std::string window = spec.window > 0 ? format(", window {}", spec.window) : "";
  return labeled(backend_.bind_attention(spec),
                 format("attention {}/{} heads of {}{}", spec.query_heads, spec.kv_heads,
                        spec.head_size, window));
}

std::unique_ptr<ActivationOp> Builder::bind_activation(const Activation& activation) const {
  return labeled(backend_.bind_activation(activation), "activation");
}

std::unique_ptr<RouteOp> Builder::bind_route(const RouteSpec& spec, std::string label) const {
  return labeled(backend_.bind_route(spec), std::move(label));
}

std::unique_ptr<ExpertsOp> Builder::bind_experts(const ExpertsSpec& spec, std::string label) const {
  const auto bind = [&](const ExpertsSpec& run) {
    std::unique_ptr<ExpertsOp> op = backend_.bind_experts(run);
    if (assembly_.on_experts) {
      assembly_.on_experts(run, *op);
    }
    return op;
  };
  return labeled(bind_mixed_experts<ExpertsOp>(spec, bind), std::move(label));
}

std::unique_ptr<ParcelOps> Builder::bind_parcels(ParcelSpec& spec) const {
  if (spec.format.code == Element::kNone) {
    spec.format.code = backend_.activation_dtype() == DType::kF32 ? Element::kF32 : Element::kBF16;
  }
  return labeled(backend_.bind_parcels(spec), format("parcels of {} bytes", spec.format.bytes()));
}

std::unique_ptr<OpenExpertsOp> Builder::bind_open_experts(const ExpertsSpec& spec,
                                                          std::string label) const {
  const auto bind = [&](const ExpertsSpec& run) { return backend_.bind_open_experts(run); };
  return labeled(bind_mixed_experts<OpenExpertsOp>(spec, bind), std::move(label));
}

std::unique_ptr<HeadProductOp> Builder::bind_head_product(const MatrixSpec& spec,
                                                          std::string label) const {
  return labeled(backend_.bind_head_product(unified(spec)), std::move(label));
}

std::unique_ptr<LatentAttentionOp> Builder::bind_latent_attention(
    const LatentAttentionSpec& spec) const {
  return labeled(backend_.bind_latent_attention(spec),
                 spec.sparsity ? "sparse latent attention" : "latent attention");
}

std::unique_ptr<IndexerOp> Builder::bind_indexer(const IndexerSpec& spec) const {
  return labeled(backend_.bind_indexer(spec), "indexer");
}

std::unique_ptr<MergeOp> Builder::bind_merge() const {
  std::unique_ptr<MergeOp> op = backend_.bind_merge();
  if (!op) {
    throw StartupError("--dcp-size above 1 is not supported on {}", backend_.description());
  }
  return labeled(std::move(op), "merge of stripes");
}

Tensor Builder::shared_selection() const {
  const int columns = assembly_.outline.shared_selection_columns;
  return columns > 0 ? selection(columns) : Tensor{};
}

Tensor Builder::selection(int columns, bool is_inherited) const {
  if (is_inherited) {
    assembly_.outline.shared_selection_columns = columns;
  }
  // One of two batches may be a padding row, after all the step's tokens.
  const int rows = limits_.step_tokens + (mesh().traffic.overlaps_two_batches ? 1 : 0);
  if (!assembly_.selection_memory) {
    assembly_.selection_memory =
        backend_.allocate(int64_t{rows} * columns * element_bytes(DType::kI32));
    assembly_.selection_columns = columns;
  }
  if (columns != assembly_.selection_columns) {
    throw StartupError("config.json: all sparse attention must have the same index_topk");
  }
  return Tensor::dense(assembly_.selection_memory.get(), DType::kI32, rows, columns);
}

std::unique_ptr<RecurrenceOp> Builder::bind_recurrence(const RecurrenceSpec& spec) const {
  return labeled(backend_.bind_recurrence(spec), "recurrence");
}

std::unique_ptr<OutputGateOp> Builder::bind_output_gate(const OutputGateSpec& spec) const {
  return labeled(backend_.bind_output_gate(spec), "output gate");
}

std::unique_ptr<StreamWeightsOp> Builder::bind_stream_weights(const StreamWeightsSpec& spec) const {
  return labeled(backend_.bind_stream_weights(spec), "stream weights");
}

std::unique_ptr<StreamMixOp> Builder::bind_stream_mix(int width) const {
  return labeled(backend_.bind_stream_mix(width), "stream mix");
}

std::unique_ptr<EncoderOps> Builder::bind_encoder_ops(const EncoderSpec& spec) const {
  return labeled(backend_.bind_encoder_ops(spec), "encoder");
}

RotaryId Builder::bind_rotary(const RotarySpec& spec) const {
  std::vector<Assembly::Rotary>& rotaries = assembly_.rotaries;
  auto found = std::ranges::find(rotaries, spec, &Assembly::Rotary::spec);
  if (found == rotaries.end()) {
    found = rotaries.insert(found, {spec, labeled(backend_.bind_rotary(spec), "rotary")});
  }
  return RotaryId(found - rotaries.begin());
}

int Builder::cache_group(const Retention& retention) const {
  std::vector<CacheGroup>& groups = assembly_.layout.groups;
  auto found = std::ranges::find(groups, retention, &CacheGroup::retention);
  if (found == groups.end()) {
    found = groups.insert(found, {.retention = retention});
  }
  return found - groups.begin();
}

ClaimId Builder::claim(int group, const Plane& plane, int heads, PageCuts cuts) const {
  const std::string name = std::string(plane_prefix_) + plane.name;
  std::vector<Plane>& planes = assembly_.layout.groups[group].planes;
  auto found = std::ranges::find_if(planes, [&](const Plane& known) {
    return known.name == name && known.format == plane.format &&
           known.page_bytes == plane.page_bytes;
  });
  if (found == planes.end()) {
    found = planes.insert(found, {name, plane.format, plane.page_bytes, 0, plane.array_row_bytes});
  }
  assembly_.claims.push_back(
      {group, static_cast<int>(found - planes.begin()), found->layers++, heads, std::move(cuts)});
  return ClaimId(assembly_.claims.size() - 1);
}

}  // namespace sapwood
