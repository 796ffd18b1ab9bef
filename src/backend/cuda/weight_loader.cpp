#include "backend/cuda/weight_loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/kernels/rows.h"

namespace sapwood::cuda {
namespace {

// Pinning is slow, and a small buffer is still in the processor's cache when the GPU reads it.
constexpr int64_t kPieceBytes = 2 << 20;
constexpr unsigned kMaxWorkers = 12;

// A pinned buffer, and the stream that empties it.
class Lane {
 public:
  explicit Lane(const Device& device) : buffer_(device.allocate_pinned(kPieceBytes)) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    drain();
    cudaStreamDestroy(stream_);
  }

  void send(const WeightSource& source, int64_t first_row, Tensor target) {
    drain();
    source.read_as(DType::kBF16, first_row * target.columns, int64_t{target.rows} * target.columns,
                   buffer_.get());
    const size_t row_bytes = 2 * target.columns;
    check(target.stride == target.columns
              ? cudaMemcpyAsync(target.data, buffer_.get(), target.rows * row_bytes,
                                cudaMemcpyDefault, stream_)
              : cudaMemcpy2DAsync(target.data, 2 * target.stride, buffer_.get(), row_bytes,
                                  row_bytes, target.rows, cudaMemcpyDefault, stream_),
          "uploading weights");
  }

 private:
  void drain() { check(cudaStreamSynchronize(stream_), "uploading weights"); }

  Buffer buffer_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

WeightLoader::~WeightLoader() {
  {
    const std::lock_guard lock(mutex_);
    pieces_.clear();
  }
  join();
}

void WeightLoader::load(const WeightSource& source, Tensor target, const Buffer& owner) {
  if (device_.only_plans()) {
    return;
  }
  if (source.noise) {
    fill_noise(device_.queue(), *source.noise, target);
    return;
  }
  const auto shared = std::make_shared<const WeightSource>(source);
  const int piece_rows = static_cast<int>(kPieceBytes / 2 / target.columns);
  SAPWOOD_CHECK(piece_rows > 0);
  const std::lock_guard lock(mutex_);
  for (int row = 0; row < target.rows; row += piece_rows) {
    pieces_.push_back(
        {shared, row, target.row_range(row, std::min(piece_rows, target.rows - row)), owner});
  }
  const size_t most_workers = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxWorkers);
  while (workers_.size() < std::min(most_workers, pieces_.size())) {
    workers_.emplace_back(&WeightLoader::work, this);
  }
  changed_.notify_all();
}

void WeightLoader::finish() {
  join();
  if (failure_) {
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void WeightLoader::join() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : std::exchange(workers_, {})) {
    worker.join();
  }
}

bool WeightLoader::take(Piece& piece) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !pieces_.empty(); });
  if (pieces_.empty() || failure_) {
    return false;
  }
  piece = std::move(pieces_.front());
  pieces_.pop_front();
  return true;
}

void WeightLoader::work() {
  try {
    Piece piece{};
    std::array lanes{Lane(device_), Lane(device_)};
    for (size_t turn = 0; take(piece); ++turn) {
      lanes[turn % lanes.size()].send(*piece.source, piece.first_row, piece.target);
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

}  // namespace sapwood::cuda
