#include "backend/cuda/copy_queue.h"

#include <sys/mman.h>

#include <cstring>
#include <limits>
#include <vector>

#include "backend/cuda/handles.h"
#include "backend/cuda/kernels/page_copy.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

// The most that the copy engine steps between the rows of one command.
constexpr int64_t kMostPitchBytes = std::numeric_limits<int32_t>::max();
// Fewer rows than this cost the calling thread less as entries of a batch than as a command.
constexpr int kLeastPitchedRows = 4;

class EventMark final : public CopyMark {
 public:
  EventMark(const Device& device, cudaStream_t stream) : device_(device), stream_(stream) {
    device.select();
    event_ = make_event(cudaEventBlockingSync);
  }

  void place() override { check(cudaEventRecord(event_.get(), stream_), "marking a copy"); }
  void wait() const override {
    device_.select();
    check(cudaEventSynchronize(event_.get()), "copying pages");
  }
  void hold_steps() const override { hold(device_.queue().stream); }
  void hold(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_.get()), "awaiting a copy");
  }

 private:
  const Device& device_;
  cudaStream_t stream_;
  Event event_;
};

// How many pages from the first on are neighbours on both sides. No command may cross slabs, which
// are pinned one by one.
int neighbours(const PlaneCopy& copy, std::span<const PagePair> pages) {
  int count = 1;
  while (count < std::ssize(pages) && pages[count].source == pages[0].source + count &&
         pages[count].target == pages[0].target + count &&
         pages[count].source % copy.source.slab_pages != 0 &&
         pages[count].target % copy.target.slab_pages != 0) {
    ++count;
  }
  return count;
}

// Turns copies into the fewest commands for the copy engine.
class DirectCopier {
 public:
  void copy(cudaStream_t stream, const PlaneCopy& copy) {
    const PlaneMemory& source = copy.source;
    const PlaneMemory& target = copy.target;
    for (std::span<const PagePair> pages = copy.pages; !pages.empty();) {
      const int count = neighbours(copy, pages);
      const bool rows_are_pages = count >= copy.layers;
      for (int index = 0; index < (rows_are_pages ? copy.layers : count); ++index) {
        const int layer = copy.first_layer + (rows_are_pages ? index : 0);
        const PagePair& pair = pages[rows_are_pages ? 0 : index];
        add(stream, {.source = source.at(layer, pair.source),
                     .target = target.at(layer, pair.target),
                     .source_pitch = rows_are_pages ? source.page_stride : source.layer_stride,
                     .target_pitch = rows_are_pages ? target.page_stride : target.layer_stride,
                     .row_bytes = source.page_bytes,
                     .count = rows_are_pages ? count : copy.layers});
      }
      pages = pages.subspan(count);
    }
    send_batch(stream);
  }

 private:
  struct Rows {
    const std::byte* source = nullptr;
    std::byte* target = nullptr;
    int64_t source_pitch = 0;
    int64_t target_pitch = 0;
    int64_t row_bytes = 0;
    int count = 0;
  };

  void add(cudaStream_t stream, const Rows& rows) {
    if (rows.source_pitch == rows.row_bytes && rows.target_pitch == rows.row_bytes) {
      add_to_batch(rows.source, rows.target, rows.count * rows.row_bytes);
    } else if (rows.count >= kLeastPitchedRows && rows.source_pitch <= kMostPitchBytes &&
               rows.target_pitch <= kMostPitchBytes) {
      check(cudaMemcpy2DAsync(rows.target, rows.target_pitch, rows.source, rows.source_pitch,
                              rows.row_bytes, rows.count, cudaMemcpyDefault, stream),
            "copying pages");
    } else {
      for (int row = 0; row < rows.count; ++row) {
        add_to_batch(rows.source + row * rows.source_pitch, rows.target + row * rows.target_pitch,
                     rows.row_bytes);
      }
    }
  }

  void add_to_batch(const void* source, void* target, int64_t bytes) {
    sources_.push_back(source);
    targets_.push_back(target);
    sizes_.push_back(bytes);
  }

  void send_batch(cudaStream_t stream) {
    if (sizes_.empty()) {
      return;
    }
    cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                    .flags = cudaMemcpyFlagPreferOverlapWithCompute};
    size_t first_with_attributes = 0;
    check(cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(),
                               &attributes, &first_with_attributes, 1, stream),
          "copying pages");
    sources_.clear();
    targets_.clear();
    sizes_.clear();
  }

  std::vector<const void*> sources_;
  std::vector<void*> targets_;
  std::vector<size_t> sizes_;
};

class StreamCopyQueue final : public CopyQueue {
 public:
  StreamCopyQueue(const Device& device, CopyMethod method) : device_(device), method_(method) {
    device.select();
    stream_ = make_urgent_stream();
  }
  StreamCopyQueue(const StreamCopyQueue&) = delete;
  StreamCopyQueue& operator=(const StreamCopyQueue&) = delete;
  ~StreamCopyQueue() override { cudaStreamSynchronize(stream_.get()); }

  std::shared_ptr<void> pin(std::span<std::byte> slab) const override {
    device_.select();
    // Most of the time goes to committing the memory, which would otherwise happen under a lock of
    // the driver's that launches need too.
    if (madvise(slab.data(), slab.size(), MADV_POPULATE_WRITE) != 0) {
      std::memset(slab.data(), 0, slab.size());
    }
    if (const cudaError_t status = cudaHostRegister(
            slab.data(), slab.size(), cudaHostRegisterPortable | cudaHostRegisterMapped);
        status != cudaSuccess) {
      cudaGetLastError();
      throw StartupError("cannot pin host memory: {}", cudaGetErrorString(status));
    }
    std::shared_ptr<void> pinned(slab.data(), cudaHostUnregister);
    void* address = nullptr;
    cudaHostGetDevicePointer(&address, slab.data(), 0);
    if (method_ == CopyMethod::kKernel && address != slab.data()) {
      throw StartupError("kernels cannot reach host memory here; pass --hicache-io-backend direct");
    }
    return pinned;
  }

  void copy(const PlaneCopy& copy) override {
    device_.select();
    if (method_ == CopyMethod::kKernel) {
      copy_pages(stream_.get(), copy);
    } else {
      direct_.copy(stream_.get(), copy);
    }
  }

  std::unique_ptr<CopyMark> make_mark() override {
    return std::make_unique<EventMark>(device_, stream_.get());
  }
  void await(const CopyMark& mark) override {
    static_cast<const EventMark&>(mark).hold(stream_.get());
  }

 private:
  const Device& device_;
  CopyMethod method_;
  Stream stream_;
  DirectCopier direct_;
};

}  // namespace

std::unique_ptr<CopyQueue> make_copy_queue(const Device& device, CopyMethod method) {
  return std::make_unique<StreamCopyQueue>(device, method);
}

}  // namespace sapwood::cuda
