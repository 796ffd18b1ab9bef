#include "backend/ref/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>

#include "backend/ref/host_copy_queue.h"
#include "backend/ref/host_limits.h"
#include "base/error.h"

namespace sapwood::ref {
namespace {

class PassedFence final : public Fence {
 public:
  void place() override {}
  void wait() override {}
};

class Rotary final : public RotaryOp {
 public:
  explicit Rotary(RotarySpec spec) : spec_(std::move(spec)) {}

  std::string kernels() const override { return "scalar"; }

  void run(const Batch& batch, Tensor angles) const override {
    const size_t pairs = spec_.frequencies.size();
    for (int token = 0; token < batch.shape.tokens; ++token) {
      auto* row = angles.row<float>(token);
      const int position = batch.positions[token];
      for (int rotation = 0; rotation < spec_.chunks.rotations(); ++rotation, row += 2 * pairs) {
        const auto turns = static_cast<float>(spec_.chunks.rotated_position(rotation, position));
        const float magnitude = spec_.magnitude * spec_.chunks.magnitude(rotation, position);
        for (size_t pair = 0; pair < pairs; ++pair) {
          row[pair] = std::cos(turns * spec_.frequencies[pair]) * magnitude;
          row[pairs + pair] = std::sin(turns * spec_.frequencies[pair]) * magnitude;
        }
      }
    }
  }

 private:
  RotarySpec spec_;
};

// Zero pages that cost nothing until they are written.
std::byte* map_pages(int64_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    throw StartupError("cannot reserve {} of memory: {}", format_bytes(bytes),
                       std::strerror(errno));
  }
  return static_cast<std::byte*>(pages);
}

}  // namespace

HostBackend::HostBackend(const BackendOptions& options)
    : options_(options),
      host_(options.planned_memory_bytes > 0
                ? HostMemory{options.planned_memory_bytes, options.planned_memory_bytes}
                : host_memory()),
      allocated_bytes_(std::make_shared<std::atomic<int64_t>>(0)) {
  if (options.dtype != DType::kBF16 && options.dtype != DType::kF32) {
    throw StartupError("the CPU runs bfloat16 and float32, not {}", dtype_name(options.dtype));
  }
}

DeviceMemory HostBackend::memory() const {
  return {.total_bytes = host_.total_bytes,
          .free_bytes = host_.free_bytes - *allocated_bytes_,
          .allocated_bytes = *allocated_bytes_,
          .workspaces = workspaces_};
}

Buffer HostBackend::allocate(int64_t bytes) {
  const int64_t mapped_bytes = std::max<int64_t>(bytes, 1);
  std::byte* pages = map_pages(mapped_bytes);
  *allocated_bytes_ += bytes;
  return {pages, [bytes, mapped_bytes, total = allocated_bytes_](std::byte* data) {
            munmap(data, mapped_bytes);
            *total -= bytes;
          }};
}

Buffer HostBackend::allocate_staging(int64_t bytes) {
  const int64_t mapped_bytes = std::max<int64_t>(bytes, 1);
  return {map_pages(mapped_bytes), [mapped_bytes](std::byte* data) { munmap(data, mapped_bytes); }};
}

void HostBackend::upload(const void* staging, void* device, int64_t bytes) {
  copy(staging, device, bytes);
}

void HostBackend::download(const void* device, void* staging, int64_t bytes) {
  copy(device, staging, bytes);
}

void HostBackend::copy(const void* source, void* target, int64_t bytes) {
  std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(target));
}

std::unique_ptr<Fence> HostBackend::make_fence() {
  return std::make_unique<PassedFence>();
}

std::unique_ptr<CopyQueue> HostBackend::make_copy_queue(CopyMethod /*method*/) {
  return ref::make_copy_queue(options().threads > 0 ? options().threads : usable_cores());
}

const float* HostBackend::load_floats(std::span<const float> values) {
  *allocated_bytes_ += static_cast<int64_t>(values.size_bytes());
  const std::vector<float>& kept = floats_.emplace_back(values.begin(), values.end());
  weights_.push_back(std::as_bytes(std::span(kept)));
  return kept.data();
}

Buffer HostBackend::allocate_weights(int64_t bytes) {
  const Buffer& buffer = weight_buffers_.emplace_back(allocate(bytes));
  weights_.emplace_back(buffer.get(), bytes);
  return buffer;
}

uint64_t HostBackend::checksum(Region region) {
  return sum_terms(region, 0, std::ssize(region) / 8) +
         checksum_tail(region.data(), std::ssize(region));
}

uint64_t HostBackend::sum_terms(Region region, int64_t first, int64_t end) {
  uint64_t sum = 0;
  for (int64_t index = first; index < end; ++index) {
    uint64_t word = 0;
    std::memcpy(&word, region.data() + 8 * index, sizeof(word));
    sum += checksum_term(word, index);
  }
  return sum;
}

std::unique_ptr<RotaryOp> HostBackend::bind_rotary(const RotarySpec& spec) {
  return std::make_unique<Rotary>(spec);
}

}  // namespace sapwood::ref
