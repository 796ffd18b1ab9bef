// All that a layer's constructor may do: name weights, claim cache and receive bound ops. A builder
// is a cheap handle on one place in the checkpoint's tree of names.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "layers/adaptation.h"
#include "layers/assembly.h"
#include "layers/sharding.h"
#include "ops/backend.h"

namespace sapwood {

struct BuildLimits {
  int step_tokens = 0;
  int logit_rows = 0;
  int context_tokens = 0;
};

class Builder {
 public:
  Builder(Backend& backend, const Checkpoint& checkpoint, const BuildLimits& limits,
          Assembly& assembly);

  // A builder whose names start with "<child>."
  Builder at(std::string_view child) const;
  // One for a draft model, whose planes get names of their own. Null: it is in this checkpoint.
  Builder for_draft(const Checkpoint* checkpoint) const;
  // The same place, which is the language model or one of its layers, with its projections open to
  // adapters.
  Builder adaptable() const;
  // Whether the projections here are.
  bool is_adaptable() const { return layer_start_.has_value(); }
  // The same place, for weights that all ranks of a stage divide, and that take the tokens of all
  // its attention groups.
  Builder for_stage() const;
  const BuildLimits& limits() const { return limits_; }
  const Mesh& mesh() const { return assembly_.mesh; }
  const Outline& outline() const { return assembly_.outline; }
  bool is_draft() const { return !plane_prefix_.empty(); }
  // Among the stages that divide the layers here. A draft is whole, on the last.
  Peer stage() const { return is_draft() ? Peer{} : mesh().among_stages(); }
  int page_tokens() const { return assembly_.layout.page_tokens; }
  // Among the ranks that divide the weights here: as a rule, those of an attention group.
  Peer peer() const { return spans_stage_ ? mesh().in_stage() : mesh().in_attention_group(); }
  // False for a single rank, and in a plan.
  bool has_comm() const { return assembly_.comm != nullptr; }

  bool has(std::string_view name) const;
  // `shape` is that of the checkpoint's tensor. The result is this rank's part of it.
  WeightSource weight(std::string_view name, const Shape& shape, Sharding sharding) const;
  // One tensor that stacks several weights, cut into parts with these first dimensions.
  // `part_shape` holds the other dimensions. Ranks divide each part by itself.
  std::vector<WeightSource> stacked_weights(std::string_view name, std::span<const int> sizes,
                                            const Shape& part_shape, Sharding sharding) const;
  std::vector<int64_t> integers(std::string_view name, int64_t count) const;
  // See Checkpoint::transposed_experts.
  std::vector<WeightSource> transposed_experts(std::string_view name, const Shape& shape,
                                               int parts) const;

  const float* load(std::span<const float> values) const;
  std::shared_ptr<const Matrix> load(const MatrixSpec& spec) const;

  // The label tells people which op this is, in the list of chosen kernels.
  std::unique_ptr<LinearOp> bind_linear(const LinearSpec& spec, std::string label) const;
  std::unique_ptr<EmbeddingOp> bind_embedding(const EmbeddingSpec& spec) const;
  std::unique_ptr<NormOp> bind_norm(int width) const;
  std::unique_ptr<AttentionOp> bind_attention(const AttentionSpec& spec) const;
  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) const;
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec, std::string label) const;
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec, std::string label) const;
  std::unique_ptr<OpenExpertsOp> bind_open_experts(const ExpertsSpec& spec,
                                                   std::string label) const;
  // A format whose code is kNone gets that of the activation type.
  std::unique_ptr<ParcelOps> bind_parcels(ParcelSpec& spec) const;
  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec, std::string label) const;
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(const LatentAttentionSpec& spec) const;
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) const;
  std::unique_ptr<MergeOp> bind_merge() const;
  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) const;
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) const;
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) const;
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) const;
  std::unique_ptr<EncoderOps> bind_encoder_ops(const EncoderSpec& spec) const;
  // Equal specs get the same id, so their angles are computed once in a step.
  RotaryId bind_rotary(const RotarySpec& spec) const;

  // Offers the parts of a product to adapters, by names relative to this place.
  std::optional<LowRankSite> adapt(std::vector<Projection> parts, const LowRankSite& site) const;
  // See Adaptation::opts_in.
  bool adapts(const std::string& experts) const;

  // Layers with equal retention share a group, and so their page ids.
  int cache_group(const Retention& retention) const;
  ClaimId claim(int group, const Plane& plane, int heads = 0, PageCuts cuts = {}) const;
  // Where an indexer leaves its choice for its own and later layers: int32 [step_tokens, columns].
  Tensor selection(int columns, bool is_inherited = false) const;
  // The same if some layer, of any stage, inherits an earlier one's choice. Else it has no columns.
  Tensor shared_selection() const;

 private:
  template <class BoundOp>
  std::unique_ptr<BoundOp> labeled(std::unique_ptr<BoundOp> op, std::string label) const {
    assembly_.ops.push_back({std::move(label), op.get()});
    return op;
  }

  Backend& backend_;
  const Checkpoint& checkpoint_;
  BuildLimits limits_;
  Assembly& assembly_;
  std::string prefix_;
  bool spans_stage_ = false;
  std::string_view plane_prefix_;
  std::optional<size_t> layer_start_;  // in the prefix, if this place can be adapted
};

}  // namespace sapwood
