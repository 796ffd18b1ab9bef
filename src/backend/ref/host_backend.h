// What the back ends that run on the host share: memory, and a queue that runs its work at once.
//
// Memory costs nothing until it is written, so one that only plans allocates as usual, and leaves
// its matrices unfilled.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "backend/ref/host_limits.h"
#include "ops/backend.h"

namespace sapwood::ref {

class HostBackend : public Backend {
 public:
  explicit HostBackend(const BackendOptions& options);

  bool is_host() const final { return true; }
  DType activation_dtype() const final { return DType::kF32; }

  DeviceMemory memory() const final;
  Buffer allocate(int64_t bytes) override;
  Buffer allocate_staging(int64_t bytes) final;

  void upload(const void* staging, void* device, int64_t bytes) final;
  void download(const void* device, void* staging, int64_t bytes) final;
  void copy(const void* source, void* target, int64_t bytes) final;
  std::unique_ptr<Fence> make_fence() final;
  std::unique_ptr<CopyQueue> make_copy_queue(CopyMethod method) final;
  std::function<void()> capture(std::function<void()> enqueue) final { return enqueue; }

  uint64_t checksum(Region region) override;
  std::vector<Region> weights() const final { return weights_; }

  const float* load_floats(std::span<const float> values) final;

  std::unique_ptr<RotaryOp> bind_rotary(const RotarySpec& spec) final;
  std::unique_ptr<MergeOp> bind_merge() final;
  std::unique_ptr<SpeculationOp> bind_speculation() final;
  std::unique_ptr<VisionOp> bind_vision() final;
  void set_cache_code(CacheCode code) final { options_.cache_code = code; }

 protected:
  const BackendOptions& options() const { return options_; }
  // Tells `memory` that some of what is allocated holds no weights.
  void note_workspace(MemoryUse workspace) { workspaces_.push_back(std::move(workspace)); }
  Buffer allocate_weights(int64_t bytes);
  // Of the region's whole words from `first` up to `end`.
  static uint64_t sum_terms(Region region, int64_t first, int64_t end);

 private:
  BackendOptions options_;
  HostMemory host_;  // before anything was allocated
  std::vector<MemoryUse> workspaces_;
  // Shared with the buffers, which may outlive the back end.
  std::shared_ptr<std::atomic<int64_t>> allocated_bytes_;
  std::deque<std::vector<float>> floats_;
  std::vector<Region> weights_;
  std::vector<Buffer> weight_buffers_;
};

}  // namespace sapwood::ref
