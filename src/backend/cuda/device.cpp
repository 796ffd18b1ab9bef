#include "backend/cuda/device.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "backend/cuda/links.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/fatal.h"

namespace sapwood::cuda {
namespace {

// The driver gives out all but small allocations in whole pages.
constexpr int64_t kPageBytes = 2 << 20;

// Not null, so that an arena takes it for memory, and aligned as real memory is.
std::byte* planned_address() {
  alignas(256) static std::byte nothing;
  return &nothing;
}

void measure_memory(GpuModel& model) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring memory");
  model.total_bytes = static_cast<int64_t>(total_bytes);
  model.free_bytes = static_cast<int64_t>(free_bytes);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    exit_at_once(sapwood::format("CUDA failed while {}: {}", action, cudaGetErrorString(status)));
  }
}

void allow_shared_memory(const void* kernel, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> limits;  // by GPU and kernel, as the driver's
  int gpu = 0;
  check(cudaGetDevice(&gpu), "reserving shared memory");
  const std::scoped_lock lock(mutex);
  if (int& limit = limits[{gpu, kernel}]; limit < bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "reserving shared memory");
    limit = bytes;
  }
}

void select_gpu(int index) {
  thread_local int selected = -1;
  if (selected != index) {
    check(cudaSetDevice(index), "selecting the GPU");
    selected = index;
  }
}

int64_t free_bytes(int gpu) {
  select_gpu(gpu);
  GpuModel model;
  measure_memory(model);
  return model.free_bytes;
}

Device::Device(const BackendOptions& options)
    : index_(options.device_index),
      only_plans_(options.only_plans()),
      is_shared_(options.device_ranks > 1),
      model_(only_plans_ && options.planned_device != BackendOptions::kLocalDevice
                 ? find_gpu_model(options.planned_device)
                 : open()),
      expert_bytes_to_offload_(options.offloaded_expert_bytes),
      dense_bytes_to_offload_(options.offloaded_dense_bytes) {
  if (!only_plans_) {
    check(cudaStreamCreateWithFlags(&model_.queue.stream, cudaStreamNonBlocking),
          "creating a stream");
  } else if (options.planned_memory_bytes > 0) {
    model_.free_bytes += options.planned_memory_bytes - model_.total_bytes;
    model_.total_bytes = options.planned_memory_bytes;
  }
  if (options.device_free_bytes > 0) {
    model_.free_bytes = options.device_free_bytes;
  }
  model_.total_bytes /= options.device_ranks;
  model_.free_bytes /= options.device_ranks;
}

Device::~Device() {
  if (!only_plans_) {
    cudaStreamDestroy(model_.queue.stream);
  }
}

GpuModel Device::open() const {
  if (const cudaError_t status = cudaSetDevice(index_); status != cudaSuccess) {
    throw StartupError("cannot use GPU {}: {}", index_, cudaGetErrorString(status));
  }
  select_gpu(index_);  // which remembers it
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index_), "reading the GPU's properties");
  GpuModel model{
      .name = properties.name,
      .queue = {.generation = properties.major,
                .multiprocessors = properties.multiProcessorCount,
                .max_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)}};
  measure_memory(model);
  return model;
}

void Device::select() const {
  if (!only_plans_) {
    select_gpu(index_);
  }
}

const Queue& Device::queue() const {
  select();
  return model_.queue;
}

DeviceMemory Device::memory() const {
  GpuModel now{.total_bytes = model_.total_bytes,
               .free_bytes = model_.free_bytes - *allocated_bytes_};
  if (!only_plans_ && !is_shared_) {
    select();
    measure_memory(now);
  }
  return {now.total_bytes, now.free_bytes, *allocated_bytes_, offloaded_bytes_};
}

Buffer Device::allocate(int64_t bytes) {
  select();
  void* data = planned_address();
  if (!only_plans_ && cudaMalloc(&data, std::max<int64_t>(bytes, 1)) != cudaSuccess) {
    cudaGetLastError();
    throw StartupError(
        "{} is out of memory: {} more are needed, with {} in use by this server and {} free; "
        "use a smaller model, or lower --chunked-prefill-size or --max-running-requests",
        name(), format_bytes(bytes), format_bytes(*allocated_bytes_),
        format_bytes(memory().free_bytes));
  }
  const int64_t taken_bytes = bytes > kPageBytes / 2 ? round_up(bytes, kPageBytes) : bytes;
  *allocated_bytes_ += taken_bytes;
  return {static_cast<std::byte*>(data),
          [account = allocated_bytes_, taken_bytes](std::byte* owned) {
            if (owned != planned_address()) {
              cudaFree(owned);
            }
            *account -= taken_bytes;
          }};
}

Buffer Device::allocate_zeroed(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  if (!only_plans_) {
    check(cudaMemsetAsync(buffer.get(), 0, bytes, model_.queue.stream), "clearing memory");
  }
  return buffer;
}

Buffer Device::allocate_pinned(int64_t bytes) const {
  if (only_plans_) {
    return {Buffer(), planned_address()};
  }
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
  weight_bytes_ += bytes;
  return note_weight(cut_piece(bytes), bytes);
}

Buffer Device::note_weight(Buffer buffer, int64_t bytes) {
  weights_.push_back({buffer, bytes});
  return buffer;
}

std::vector<Region> Device::weights() const {
  std::vector<Region> regions;
  for (const Weight& weight : weights_) {
    if (const Buffer memory = weight.memory.lock()) {
      regions.emplace_back(memory.get(), weight.bytes);
    }
  }
  return regions;
}

Buffer Device::cut_piece(int64_t bytes) {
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

Buffer Device::allocate_matrix(int64_t bytes, MatrixKind kind) {
  int64_t& bytes_to_offload =
      kind == MatrixKind::kExperts ? expert_bytes_to_offload_ : dense_bytes_to_offload_;
  if (bytes_to_offload <= 0) {
    return allocate_piece(bytes);
  }
  bytes_to_offload -= bytes;
  offloaded_bytes_ += bytes;
  return note_weight(allocate_pinned(bytes), bytes);
}

}  // namespace sapwood::cuda
