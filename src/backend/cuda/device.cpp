#include "backend/cuda/device.h"

#include <algorithm>
#include <cstdlib>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace sapwood::cuda {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    log_error("CUDA failed while {}: {}", action, cudaGetErrorString(status));
    std::abort();
  }
}

Device::Device(int index) : index_(index) {
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
    throw StartupError("cannot use GPU {}: {}", index, cudaGetErrorString(status));
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  name_ = properties.name;
  queue_.generation = properties.major;
  queue_.multiprocessors = properties.multiProcessorCount;
  queue_.max_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
  check(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking), "creating a stream");
}

Device::~Device() {
  cudaStreamDestroy(queue_.stream);
}

void Device::select() const {
  thread_local int selected = -1;
  if (selected != index_) {
    check(cudaSetDevice(index_), "selecting the GPU");
    selected = index_;
  }
}

const Queue& Device::queue() const {
  select();
  return queue_;
}

DeviceMemory Device::memory() const {
  select();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring memory");
  return {static_cast<int64_t>(total_bytes), static_cast<int64_t>(free_bytes), *allocated_bytes_};
}

Buffer Device::allocate(int64_t bytes) {
  select();
  void* data = nullptr;
  if (cudaMalloc(&data, std::max<int64_t>(bytes, 1)) != cudaSuccess) {
    cudaGetLastError();
    throw StartupError(
        "{} is out of memory: {} more are needed, with {} in use by this server and {} free; "
        "use a smaller model, or lower --chunked-prefill-size or --max-running-requests",
        name_, format_bytes(bytes), format_bytes(*allocated_bytes_),
        format_bytes(memory().free_bytes));
  }
  *allocated_bytes_ += bytes;
  return {static_cast<std::byte*>(data), [account = allocated_bytes_, bytes](std::byte* owned) {
            cudaFree(owned);
            *account -= bytes;
          }};
}

Buffer Device::allocate_zeroed(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  check(cudaMemsetAsync(buffer.get(), 0, bytes, queue_.stream), "clearing memory");
  return buffer;
}

Buffer Device::allocate_pinned(int64_t bytes) const {
  select();
  void* data = nullptr;
  if (const cudaError_t status = cudaMallocHost(&data, std::max<int64_t>(bytes, 1));
      status != cudaSuccess) {
    throw StartupError("cannot pin {} of host memory: {}", format_bytes(bytes),
                       cudaGetErrorString(status));
  }
  return {static_cast<std::byte*>(data), cudaFreeHost};
}

Buffer Device::allocate_piece(int64_t bytes) {
  constexpr int64_t kSlabBytes = 64 << 20;
  bytes = round_up(bytes, 256);
  if (bytes > slab_room_bytes_) {
    if (bytes > kSlabBytes / 4) {
      return allocate(bytes);
    }
    slab_ = allocate(kSlabBytes);
    slab_room_bytes_ = kSlabBytes;
  }
  std::byte* piece = slab_.get() + kSlabBytes - slab_room_bytes_;
  slab_room_bytes_ -= bytes;
  return {slab_, piece};
}

}  // namespace sapwood::cuda
