// A device: its memory, one ordered queue of work, and the kernels that ops are bound to.
//
// A back end is used by one thread at a time. Loading comes first: `load_*` and `bind_*` throw a
// StartupError for what the device cannot run or hold, and `finish_loading` ends that stage.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "format/cache_code.h"
#include "ops/attention.h"
#include "ops/checksum.h"
#include "ops/encoder.h"
#include "ops/latent.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "ops/norm.h"
#include "ops/output_gate.h"
#include "ops/recurrence.h"
#include "ops/step_ops.h"
#include "ops/streams.h"

namespace sapwood {

class LowRankOp;
class OpenExpertsOp;
class ParcelOps;
class SpeculationOp;
class VisionOp;
struct LowRankSpec;
struct ParcelSpec;

class CopyQueue;
enum class CopyMethod : uint8_t;

struct BackendOptions {
  DType dtype = DType::kBF16;  // of weights and cache: bfloat16 or float32
  int page_tokens = 16;        // a power of two, at most 256
  int max_rows = 0;            // in a batch, padding included
  int max_tokens = 0;          // in a batch, padding included
  int context_tokens = 0;
  int threads = 0;  // of a CPU back end; 0: as many as affinity and quota allow
  int device_index = 0;
  int device_ranks = 1;           // that share a GPU, each with an equal part of its memory
  int64_t device_free_bytes = 0;  // before any of those took some; 0: as many as are free now
  bool links_by_nccl = false;     // whose memory a plan must count
  CacheCode cache_code = CacheCode::kNone;  // what attention caches in place of `dtype`
  // A token's results have the same bits in any batch, however its sequence is cut into steps. An
  // op that cannot promise this is refused when it is bound.
  bool deterministic = false;
  std::string tuning_folder;  // where `sapwood tune` keeps its tables; empty: use none of them
  // A GPU keeps matrices in host memory until they add up to this: of routed experts, and of
  // others.
  int64_t offloaded_expert_bytes = 0;
  int64_t offloaded_dense_bytes = 0;
  // If not empty, the device to plan for: kLocalDevice, or the name of a GPU. The back end then
  // only counts the memory that it would take, even beyond what there is, and can run nothing.
  std::string planned_device;
  int64_t planned_memory_bytes = 0;  // if not 0, replaces the memory of the planned device

  static constexpr const char* kLocalDevice = "local";
  bool fp8_cache() const { return cache_code != CacheCode::kNone; }
  bool only_plans() const { return !planned_device.empty(); }
};

// Owned memory, aligned to 256 bytes.
using Buffer = std::shared_ptr<std::byte>;

struct MemoryUse {
  std::string purpose;
  int64_t bytes = 0;
};

struct DeviceMemory {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t allocated_bytes = 0;  // by this back end: weights, buffers and scratch
  int64_t offloaded_bytes = 0;  // of weights, which lie in host memory instead
  // The part of `allocated_bytes` that loading took for other things than weights.
  std::vector<MemoryUse> workspaces;
};

// A point in the queue.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void place() = 0;
  virtual void wait() = 0;  // until all that was queued before `place` has run
};

class Backend {
 public:
  virtual ~Backend() = default;

  // "NVIDIA H100 80GB HBM3", "CPU, 16 threads, AVX-512 BF16"
  virtual std::string description() const = 0;
  // On the host, work runs at once in the calling thread, and memory is committed when touched.
  virtual bool is_host() const = 0;
  virtual DType activation_dtype() const = 0;

  virtual DeviceMemory memory() const = 0;
  virtual Buffer allocate(int64_t bytes) = 0;          // zeroed
  virtual Buffer allocate_staging(int64_t bytes) = 0;  // host memory for `upload` and `download`

  // Queued like ops. Addresses and sizes are multiples of 4.
  virtual void upload(const void* staging, void* device, int64_t bytes) = 0;
  virtual void download(const void* device, void* staging, int64_t bytes) = 0;
  virtual void copy(const void* source, void* target, int64_t bytes) = 0;
  virtual std::unique_ptr<Fence> make_fence() = 0;
  virtual std::unique_ptr<CopyQueue> make_copy_queue(CopyMethod method) = 0;

  // Waits for the queue, and returns the sum of the region's terms and its tail.
  virtual uint64_t checksum(Region region) = 0;
  // All matrices and floats that have been loaded, in the back end's own layouts.
  virtual std::vector<Region> weights() const = 0;

  // Records the ops that `enqueue` runs, without running them, and returns what replays them. A
  // back end with no graphs returns `enqueue` itself, so what it captures must outlive the call.
  virtual std::function<void()> capture(std::function<void()> enqueue) = 0;

  // Puts what `enqueue` runs on a second queue, behind all that is queued. Later work runs beside
  // it, until the function that is returned has been called. It may be captured.
  virtual std::function<void()> aside(const std::function<void()>& enqueue) {
    enqueue();
    return [] {};
  }

  // The values live as long as the back end.
  virtual const float* load_floats(std::span<const float> values) = 0;
  // The sources may be read until `finish_loading` returns.
  virtual std::shared_ptr<const Matrix> load_matrix(const MatrixSpec& spec) = 0;

  virtual std::unique_ptr<EmbeddingOp> bind_embedding(const EmbeddingSpec& spec) = 0;
  virtual std::unique_ptr<NormOp> bind_norm(int width) = 0;
  virtual std::unique_ptr<LinearOp> bind_linear(const LinearSpec& spec) = 0;
  virtual std::unique_ptr<RotaryOp> bind_rotary(const RotarySpec& spec) = 0;
  virtual std::unique_ptr<AttentionOp> bind_attention(const AttentionSpec& spec) = 0;
  virtual std::unique_ptr<ActivationOp> bind_activation(const Activation& activation) = 0;
  virtual std::unique_ptr<RouteOp> bind_route(const RouteSpec& spec) = 0;
  virtual std::unique_ptr<ExpertsOp> bind_experts(const ExpertsSpec& spec) = 0;
  virtual std::unique_ptr<OpenExpertsOp> bind_open_experts(const ExpertsSpec& spec) = 0;
  virtual std::unique_ptr<ParcelOps> bind_parcels(const ParcelSpec& spec) = 0;
  // Loads the matrix too, as `load_matrix` does.
  virtual std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) = 0;
  virtual std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) = 0;
  virtual std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) = 0;
  // Null from a back end that does not heed the stripes in specs.
  virtual std::unique_ptr<MergeOp> bind_merge() { return nullptr; }
  virtual std::unique_ptr<RecurrenceOp> bind_recurrence(const RecurrenceSpec& spec) = 0;
  virtual std::unique_ptr<OutputGateOp> bind_output_gate(const OutputGateSpec& spec) = 0;
  virtual std::unique_ptr<StreamWeightsOp> bind_stream_weights(const StreamWeightsSpec& spec) = 0;
  virtual std::unique_ptr<StreamMixOp> bind_stream_mix(int width) = 0;
  virtual std::unique_ptr<EncoderOps> bind_encoder_ops(const EncoderSpec& spec) = 0;
  virtual std::unique_ptr<LowRankOp> bind_low_rank(const LowRankSpec& spec) = 0;
  virtual std::unique_ptr<StepOps> bind_step_ops(const StepOpsSpec& spec) = 0;
  virtual std::unique_ptr<SpeculationOp> bind_speculation() = 0;
  virtual std::unique_ptr<VisionOp> bind_vision() = 0;
  // Replaces the option for the ops that are bound from now on, such as a draft model's.
  virtual void set_cache_code(CacheCode code) = 0;

  // Waits for the weights, and allocates the scratch memory that the bound ops share.
  virtual void finish_loading() = 0;
};

}  // namespace sapwood
