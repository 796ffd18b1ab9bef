#include "backend/cpu/backend.h"

#include <sys/mman.h>

#include <exception>

#include "backend/cpu/encoder.h"
#include "backend/cpu/latent.h"
#include "backend/cpu/low_rank.h"
#include "backend/cpu/moe.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/recurrence.h"
#include "backend/ref/host_backend.h"
#include "backend/ref/host_limits.h"
#include "backend/ref/parcels.h"
#include "base/error.h"

namespace sapwood::cpu {
namespace {

const Kernels& kernels_for(InstructionSet set, DType dtype) {
  if (dtype == DType::kF32) {
    return set < InstructionSet::kAvx512 ? kAvx2Float32 : kAvx512Float32;
  }
  constexpr std::array kBySet = {&kAvx2Bf16,   &kAvx2Bf16,      &kAvx512Bf16,
                                 &kAvx512Bf16, &kAvx512DotBf16, &kAmxBf16};
  return *kBySet[static_cast<int>(set)];
}

const QuantizedKernels& integer_kernels_for(InstructionSet set) {
  constexpr std::array kBySet = {&kAvx2Integers, &kAvxVnniIntegers, &kAvx512Integers,
                                 &kAvx512VnniIntegers};
  return *kBySet[static_cast<int>(std::min(set, InstructionSet::kAvx512Vnni))];
}

class CpuBackend final : public ref::HostBackend {
 public:
  CpuBackend(InstructionSet set, const BackendOptions& options)
      : HostBackend(options),
        workers_{kernels_for(set, options.dtype),
                 ThreadPool(options.threads > 0 ? options.threads : ref::usable_cores())},
        integers_(integer_kernels_for(set)) {}

  std::string description() const override {
    const int threads = workers_.pool.size();
    return sapwood::format("CPU, {} thread{}, {}", threads, threads == 1 ? "" : "s",
                           workers_.kernels.name);
  }

  // Weights and cache are read at the speed of memory only if few reads miss the TLB. This is a
  // hint: without huge pages, all still works.
  Buffer allocate(int64_t bytes) override {
    Buffer buffer = HostBackend::allocate(bytes);
    madvise(buffer.get(), bytes, MADV_HUGEPAGE);
    return buffer;
  }

  uint64_t checksum(Region region) override {
    constexpr int64_t kTaskWords = 1 << 17;
    const int64_t words = std::ssize(region) / 8;
    std::atomic<uint64_t> sum = checksum_tail(region.data(), std::ssize(region));
    workers_.pool.run(static_cast<int>(ceil_div(words, kTaskWords)), [&](int task, int /*thread*/) {
      sum += sum_terms(region, task * kTaskWords, std::min((task + 1) * kTaskWords, words));
    });
    return sum;
  }

  std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec) override {
    pending_.push_back({make_matrix(spec, options().dtype, workers_.kernels, integers_), spec});
    return pending_.back().matrix;
  }

  std::unique_ptr<EmbeddingOp> bind_embedding(const EmbeddingSpec& spec) override {
    return make_embedding(workers_, spec);
  }
  std::unique_ptr<NormOp> bind_norm(int /*width*/) override { return make_norm(workers_); }
  std::unique_ptr<LinearOp> bind_linear(const LinearSpec& spec) override {
    return make_linear(workers_, spec);
  }
  std::unique_ptr<AttentionOp> bind_attention(const AttentionSpec& spec) override {
    return make_attention(workers_, spec, options());
  }
  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) override {
    return make_activation(workers_, activation);
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) override {
    return make_route(workers_, spec);
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) override {
    return make_experts(*this, workers_, spec, /*is_open=*/false);
  }
  std::unique_ptr<OpenExpertsOp> bind_open_experts(const ExpertsSpec& spec) override {
    return make_experts(*this, workers_, spec, /*is_open=*/true);
  }
  std::unique_ptr<ParcelOps> bind_parcels(const ParcelSpec& spec) override {
    return ref::make_parcel_ops(spec, [this, spec](int rows, const auto& body) {
      workers_.for_each_row(rows, spec.format.width, body);
    });
  }
  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) override {
    return make_head_product(*this, workers_, spec);
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) override {
    return make_latent_attention(workers_, spec, options());
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) override {
    return make_indexer(workers_, spec, options());
  }
  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return make_recurrence(workers_, spec, options());
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return make_output_gate(workers_, spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return make_stream_weights(workers_, spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return make_stream_mix(workers_, width);
  }
  std::unique_ptr<EncoderOps> bind_encoder_ops(const EncoderSpec& spec) override {
    return make_encoder_ops(workers_, spec, options().dtype);
  }
  std::unique_ptr<LowRankOp> bind_low_rank(const LowRankSpec& spec) override {
    return make_low_rank(workers_, spec, options().max_tokens);
  }
  std::unique_ptr<StepOps> bind_step_ops(const StepOpsSpec& spec) override {
    return make_step_ops(workers_, spec);
  }

  void finish_loading() override {
    place_matrices();
    if (!options().only_plans()) {
      fill_matrices();
    }
    pending_.clear();
    workers_.shared.memory = allocate(workers_.shared.bytes);
    workers_.own.memory = HostBackend::allocate(workers_.own.bytes * workers_.pool.size());
    note_workspace({"shared scratch", workers_.shared.bytes});
    note_workspace({"threads' scratch", workers_.own.bytes * workers_.pool.size()});
  }

 private:
  struct PendingMatrix {
    std::shared_ptr<PackedMatrix> matrix;
    MatrixSpec spec;
  };

  // All weights share one allocation, so that even small matrices lie in huge pages.
  void place_matrices() {
    int64_t bytes = 0;
    for (const PendingMatrix& pending : pending_) {
      bytes += pending.matrix->bytes();
    }
    const int64_t free_bytes = memory().free_bytes;
    if (bytes > free_bytes && !options().only_plans()) {
      throw StartupError("the weights need {} in {}, but only {} of memory is free",
                         format_bytes(bytes), dtype_name(options().dtype),
                         format_bytes(free_bytes));
    }
    const Buffer weights = allocate_weights(bytes);
    std::byte* next = weights.get();
    for (const PendingMatrix& pending : pending_) {
      pending.matrix->place(Buffer(weights, next));
      next += pending.matrix->bytes();
    }
  }

  void fill_matrices() {
    std::vector<std::pair<const PendingMatrix*, int>> panels;
    for (const PendingMatrix& pending : pending_) {
      for (int panel = 0; panel < pending.matrix->panels(); ++panel) {
        panels.emplace_back(&pending, panel);
      }
    }
    std::vector<PackedMatrix::Staging> staging(workers_.pool.size());
    std::atomic<bool> failed = false;
    std::exception_ptr failure;
    workers_.pool.run(static_cast<int>(panels.size()), [&](int task, int thread) {
      try {
        if (const auto [pending, panel] = panels[task]; !failed) {
          pending->matrix->fill_panel(panel, pending->spec, staging[thread]);
        }
      } catch (...) {
        if (!failed.exchange(true)) {
          failure = std::current_exception();
        }
      }
    });
    if (failure) {
      std::rethrow_exception(failure);
    }
  }

  Workers workers_;
  const QuantizedKernels& integers_;
  std::vector<PendingMatrix> pending_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  return make_backend_for(best_instruction_set(), options);
}

std::unique_ptr<Backend> make_backend_for(InstructionSet set, const BackendOptions& options) {
  SAPWOOD_CHECK(supports(set));
  return std::make_unique<CpuBackend>(set, options);
}

}  // namespace sapwood::cpu
