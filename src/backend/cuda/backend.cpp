#include "backend/cuda/backend.h"

#include "backend/cuda/context.h"
#include "backend/cuda/copy_queue.h"
#include "backend/cuda/encoder.h"
#include "backend/cuda/kernels/checksum.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/latent.h"
#include "backend/cuda/links.h"
#include "backend/cuda/low_rank.h"
#include "backend/cuda/moe.h"
#include "backend/cuda/parcels.h"
#include "backend/cuda/quantized.h"
#include "backend/cuda/recurrence.h"
#include "backend/cuda/single_launch_ops.h"
#include "backend/cuda/stripes.h"
#include "backend/cuda/team_comm.h"

namespace sapwood::cuda {
namespace {

// Below this, a kernel that reaches into pinned memory beats a switch to the copy engine and back.
constexpr int64_t kKernelCopyBytes = 256 << 10;

class EventFence : public Fence {
 public:
  explicit EventFence(const Device& device) : device_(device) {
    device.select();
    event_ = make_event();
  }

  void place() override {
    check(cudaEventRecord(event_.get(), device_.queue().stream), "placing a fence");
  }
  void wait() override { check(cudaEventSynchronize(event_.get()), "running a step"); }

 private:
  const Device& device_;
  Event event_;
};

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options) : context_(options) {
    if (options.links_by_nccl && options.only_plans()) {
      context_.scratch["allowance for NCCL"].require(kNcclBytes);
    }
  }

  std::string description() const override { return context_.device.name(); }
  bool is_host() const override { return false; }
  DType activation_dtype() const override { return DType::kBF16; }

  DeviceMemory memory() const override {
    DeviceMemory memory = context_.device.memory();
    memory.workspaces = context_.workspaces;
    return memory;
  }
  Buffer allocate(int64_t bytes) override { return context_.device.allocate_zeroed(bytes); }
  Buffer allocate_staging(int64_t bytes) override { return context_.device.allocate_pinned(bytes); }

  void upload(const void* staging, void* device, int64_t bytes) override {
    copy(staging, device, bytes);
  }
  void download(const void* device, void* staging, int64_t bytes) override {
    copy(device, staging, bytes);
  }

  void copy(const void* source, void* target, int64_t bytes) override {
    if (bytes > kKernelCopyBytes) {
      check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, context_.queue().stream),
            "copying");
    } else if (bytes > 0) {
      copy_words(context_.queue(), source, target, static_cast<int>(bytes / 4));
    }
  }

  std::unique_ptr<Fence> make_fence() override {
    return context_.device.only_plans() ? nullptr : std::make_unique<EventFence>(context_.device);
  }

  std::unique_ptr<CopyQueue> make_copy_queue(CopyMethod method) override {
    return cuda::make_copy_queue(context_.device, method);
  }

  uint64_t checksum(Region region) override {
    if (!checksums_) {
      checksums_ = context_.device.allocate_pinned(kMaxChecksumBlocks * sizeof(uint64_t));
    }
    return cuda::checksum(context_.queue(), region, reinterpret_cast<uint64_t*>(checksums_.get()));
  }
  std::vector<Region> weights() const override { return context_.device.weights(); }

  std::function<void()> capture(std::function<void()> enqueue) override {
    return sequencer_.capture(enqueue);
  }
  std::function<void()> aside(const std::function<void()>& enqueue) override {
    return sequencer_.aside(enqueue);
  }
  Comm& bind(CudaLink& link) { return *(comm_ = link.make_comm(sequencer_)); }

  const float* load_floats(std::span<const float> values) override {
    return context_.load_floats(values);
  }
  std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec) override {
    return quantized_or_plain(load_quantized_matrix, cuda::load_matrix, spec);
  }
  std::unique_ptr<EmbeddingOp> bind_embedding(const EmbeddingSpec& spec) override {
    return quantized_or_plain(bind_quantized_embedding, cuda::bind_embedding, spec);
  }
  std::unique_ptr<NormOp> bind_norm(int width) override { return cuda::bind_norm(context_, width); }
  std::unique_ptr<LinearOp> bind_linear(const LinearSpec& spec) override {
    return quantized_or_plain(bind_quantized_linear, cuda::bind_linear, spec);
  }
  std::unique_ptr<RotaryOp> bind_rotary(const RotarySpec& spec) override {
    return cuda::bind_rotary(context_, spec);
  }
  std::unique_ptr<AttentionOp> bind_attention(const AttentionSpec& spec) override {
    return cuda::bind_attention(context_, spec);
  }
  std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) override {
    return cuda::bind_activation(context_, activation);
  }
  std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) override {
    return cuda::bind_route(context_, spec);
  }
  std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) override {
    return quantized_or_plain(bind_quantized_experts, cuda::bind_experts, spec);
  }
  std::unique_ptr<ParcelOps> bind_parcels(const ParcelSpec& spec) override {
    return cuda::bind_parcels(context_, spec);
  }
  std::unique_ptr<OpenExpertsOp> bind_open_experts(const ExpertsSpec& spec) override {
    return cuda::bind_open_experts(context_, spec);
  }
  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) override {
    return quantized_or_plain(bind_quantized_head_product, cuda::bind_head_product, spec);
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) override {
    return cuda::bind_latent_attention(context_, spec);
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) override {
    return cuda::bind_indexer(context_, spec);
  }
  std::unique_ptr<MergeOp> bind_merge() override { return cuda::bind_merge(context_); }
  std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) override {
    return cuda::bind_recurrence(context_, spec);
  }
  std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) override {
    return cuda::bind_output_gate(context_, spec);
  }
  std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) override {
    return cuda::bind_stream_weights(context_, spec);
  }
  std::unique_ptr<StreamMixOp> bind_stream_mix(int width) override {
    return cuda::bind_stream_mix(context_, width);
  }
  std::unique_ptr<EncoderOps> bind_encoder_ops(const EncoderSpec& spec) override {
    return cuda::bind_encoder_ops(context_, spec);
  }
  std::unique_ptr<LowRankOp> bind_low_rank(const LowRankSpec& spec) override {
    return cuda::bind_low_rank(context_, spec);
  }
  std::unique_ptr<StepOps> bind_step_ops(const StepOpsSpec& spec) override {
    return cuda::bind_step_ops(context_, spec);
  }
  std::unique_ptr<VisionOp> bind_vision() override { return cuda::bind_vision(context_); }
  std::unique_ptr<SpeculationOp> bind_speculation() override {
    return cuda::bind_speculation(context_);
  }
  void set_cache_code(CacheCode code) override { context_.options.cache_code = code; }
  void finish_loading() override { context_.finish_loading(); }

 private:
  template <class Result, class Spec>
  Result quantized_or_plain(Result (*quantized)(Context&, const Spec&),
                            Result (*plain)(Context&, const Spec&), const Spec& spec) {
    Result result = quantized(context_, spec);
    return result ? std::move(result) : plain(context_, spec);
  }

  Context context_;
  Buffer checksums_;
  Sequencer sequencer_{context_.device};
  std::unique_ptr<Comm> comm_;
};

}  // namespace

Comm& CudaLink::bind(Backend& backend) {
  return static_cast<CudaBackend&>(backend).bind(*this);
}

Status probe(int device_index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    const bool no_driver = status == cudaErrorInsufficientDriver;
    return invalid(
        "{}", no_driver ? "there is no NVIDIA driver for CUDA 13" : cudaGetErrorString(status));
  }
  if (device_index < 0 || device_index >= count) {
    return invalid("there is no GPU {} among the {} visible", device_index, count);
  }
  int generation = 0;
  cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device_index);
  if (generation < 8) {
    return invalid("GPU {} is older than Ampere", device_index);
  }
  return Ok{};
}

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  if (!options.only_plans() || options.planned_device == BackendOptions::kLocalDevice) {
    if (const Status usable = probe(options.device_index); !usable) {
      throw StartupError("{}", usable.error().message);
    }
  }
  if (options.dtype != DType::kBF16) {
    throw StartupError("the CUDA back end runs bfloat16, not {}", dtype_name(options.dtype));
  }
  return std::make_unique<CudaBackend>(options);
}

}  // namespace sapwood::cuda
