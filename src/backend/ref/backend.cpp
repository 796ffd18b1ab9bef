#include "backend/ref/backend.h"

#include "backend/ref/host_backend.h"
#include "backend/ref/ops.h"
// clang-format off
#include "wiring/moe/ref_includes.inc"
#include "wiring/latent/ref_includes.inc"
#include "wiring/hybrid/ref_includes.inc"
// clang-format on

namespace sapwood::ref {
namespace {

// The same shapes, from sources that write nothing.
MatrixSpec unread(MatrixSpec spec, DType dtype) {
  for (WeightSource& part : spec.parts) {
    part.dtype = dtype;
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
    const int64_t bytes = int64_t{spec.rows()} * spec.inputs() * element_bytes(dtype);
    return ref::load_matrix(options().only_plans() ? unread(spec, dtype) : spec, dtype,
                            allocate(bytes));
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
// clang-format off
#include "wiring/moe/ref_members.inc"
#include "wiring/latent/ref_members.inc"
#include "wiring/hybrid/ref_members.inc"
// clang-format on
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
