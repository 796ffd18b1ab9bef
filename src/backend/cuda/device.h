// One GPU: its queue, and an account of the memory taken from it.
//
// A device that only plans keeps the same account, but hands out addresses with no memory behind
// them, and its queue takes no work.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/cuda/gpus.h"
#include "backend/cuda/kernels/queue.h"
#include "ops/backend.h"

namespace sapwood::cuda {

// A step reads all of a dense matrix, but only the experts that its tokens choose.
enum class MatrixKind : uint8_t { kDense, kExperts };

// Directs the calling thread's CUDA calls to this GPU.
void select_gpu(int index);

class Device {
 public:
  explicit Device(const BackendOptions& options);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const std::string& name() const { return model_.name; }
  bool only_plans() const { return only_plans_; }

  // Both direct the calling thread's CUDA calls to this GPU.
  void select() const;
  const Queue& queue() const;
  // The queue's work goes here, until the caller gives it its own stream back.
  void use_stream(cudaStream_t stream) { model_.queue.stream = stream; }

  // Of this rank's part, if several share the GPU.
  DeviceMemory memory() const;
  int64_t weight_bytes() const { return weight_bytes_; }  // of all pieces
  std::vector<Region> weights() const;  // the pieces and matrices that are still held

  Buffer allocate(int64_t bytes);  // not zeroed
  Buffer allocate_zeroed(int64_t bytes);
  Buffer allocate_pinned(int64_t bytes) const;

  // Many small allocations would each be rounded up to 2 MiB, so weights are cut from large slabs,
  // each of which lives as long as any of its pieces.
  Buffer allocate_piece(int64_t bytes);
  // A piece, or pinned host memory while there is more of this kind to offload. Kernels read
  // either.
  Buffer allocate_matrix(int64_t bytes, MatrixKind kind);

 private:
  struct Weight {
    std::weak_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  GpuModel open() const;
  Buffer cut_piece(int64_t bytes);
  Buffer note_weight(Buffer buffer, int64_t bytes);

  int index_;
  bool only_plans_;
  bool is_shared_;
  GpuModel model_;  // its free bytes are those before the first allocation
  std::shared_ptr<int64_t> allocated_bytes_ =
      std::make_shared<int64_t>(0);  // buffers may outlive us
  int64_t weight_bytes_ = 0;
  std::vector<Weight> weights_;
  Buffer slab_;
  int64_t slab_room_bytes_ = 0;
  int64_t expert_bytes_to_offload_;
  int64_t dense_bytes_to_offload_;
  int64_t offloaded_bytes_ = 0;
};

// Memory that ops size while they are bound, and share once loading has finished.
class Scratch {
 public:
  void require(int64_t bytes) { bytes_ = bytes > bytes_ ? bytes : bytes_; }
  void allocate(Device& device) { buffer_ = device.allocate_zeroed(bytes_); }

  int64_t bytes() const { return bytes_; }
  template <class T = void>
  T* data() const {
    return reinterpret_cast<T*>(buffer_.get());
  }

 private:
  int64_t bytes_ = 0;
  Buffer buffer_;
};

}  // namespace sapwood::cuda
