// One GPU: its queue, and an account of the memory taken from it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "backend/cuda/kernels/queue.h"
#include "ops/backend.h"

namespace sapwood::cuda {

class Device {
 public:
  explicit Device(int index);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const std::string& name() const { return name_; }

  // Both direct the calling thread's CUDA calls to this GPU.
  void select() const;
  const Queue& queue() const;

  DeviceMemory memory() const;
  Buffer allocate(int64_t bytes);  // not zeroed
  Buffer allocate_zeroed(int64_t bytes);
  Buffer allocate_pinned(int64_t bytes) const;

  // Many small allocations would each be rounded up to 2 MiB, so weights are cut from large slabs,
  // each of which lives as long as any of its pieces.
  Buffer allocate_piece(int64_t bytes);

 private:
  int index_;
  std::string name_;
  Queue queue_;
  std::shared_ptr<int64_t> allocated_bytes_ =
      std::make_shared<int64_t>(0);  // buffers may outlive us
  Buffer slab_;
  int64_t slab_room_bytes_ = 0;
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
