#include "backend/ref/backend.h"

#include "backend/ref/encoder.h"
#include "backend/ref/host_backend.h"
#include "backend/ref/latent.h"
#include "backend/ref/low_rank.h"
#include "backend/ref/moe.h"
#include "backend/ref/ops.h"
#include "backend/ref/parcels.h"
#include "backend/ref/recurrence.h"

namespace sapwood::ref {
namespace {

// The same shapes, from sources that write nothing.
MatrixSpec unread(MatrixSpec spec, DType dtype) {
  for (WeightSource& part : spec.parts) {
    part.dtype = dtype;
    part.quantized = nullptr;
    part.read = [](int64_t /*offset*/, std::span<std::byte> /*out*/) {};
  }
  return spec;
}

class ReferenceBackend final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  std::string description() const override { return "CPU, scalar reference"; }

  std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec) override {
    const DType dtype = options().dtype;
    return ref::load_matrix(options().only_plans() ? unread(spec, dtype) : spec, dtype,
                            allocate_weights(matrix_bytes(spec, dtype)));
  }

  std::unique_ptr<EmbeddingOp> bind_embedding(const EmbeddingSpec& spec) override {
    return make_embedding(spec);
  }
  std::unique_ptr<NormOp> bind_norm(int /*width*/) override { return make_norm(); }
  std::unique_ptr<LinearOp> bind_linear(const LinearSpec& spec) override {
    return make_linear(spec);
  }
  std::unique_ptr<AttentionOp> bind_attention(const AttentionSpec& spec) override {
    return make_attention(spec, options());
  }
  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) override {
    return make_activation(activation);
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) override { return make_route(spec); }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) override {
    return make_experts(*this, spec);
  }
  std::unique_ptr<ParcelOps> bind_parcels(const ParcelSpec& spec) override {
    return make_parcel_ops(spec);
  }
  std::unique_ptr<OpenExpertsOp> bind_open_experts(const ExpertsSpec& spec) override {
    return make_experts(*this, spec);
  }
  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) override {
    return make_head_product(*this, spec, options());
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) override {
    return make_latent_attention(spec, options());
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) override {
    return make_indexer(spec, options());
  }
  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return make_recurrence(spec);
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return make_output_gate(spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return make_stream_weights(spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return make_stream_mix(width);
  }
  std::unique_ptr<EncoderOps> bind_encoder_ops(const EncoderSpec& spec) override {
    return make_encoder_ops(spec);
  }
  std::unique_ptr<LowRankOp> bind_low_rank(const LowRankSpec& /*spec*/) override {
    return make_low_rank();
  }
  std::unique_ptr<StepOps> bind_step_ops(const StepOpsSpec& /*spec*/) override {
    return make_step_ops();
  }

  void finish_loading() override {}
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  return std::make_unique<ReferenceBackend>(options);
}

}  // namespace sapwood::ref
