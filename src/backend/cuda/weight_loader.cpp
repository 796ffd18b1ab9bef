#include "backend/cuda/weight_loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/kernels/rows.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

// Pinning is slow, and a small buffer is still in the processor's cache when the GPU reads it.
constexpr int64_t kPieceBytes = 2 << 20;
constexpr unsigned kMaxWorkers = 12;
constexpr int kFieldAlignment = 16;

}  // namespace

// A pinned buffer, and the stream that empties it.
class WeightLoader::Lane {
 public:
  explicit Lane(const Device& device) : buffer_(device.allocate_pinned(kPieceBytes)) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    drain();
    cudaFree(fields_);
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

  void send(const QuantizedWeight& weight, int first_row, int rows, const TilePlace& target) {
    drain();
    if (fields_ == nullptr && cudaMalloc(&fields_, kPieceBytes) != cudaSuccess) {
      throw StartupError("the GPU ran out of memory while loading weights; use a smaller model");
    }
    FieldPointers on_host;
    FieldPointers on_gpu;
    int64_t bytes = 0;
    for (const Field field : kFields) {
      on_host[field] = reinterpret_cast<uint8_t*>(buffer_.get()) + bytes;
      on_gpu[field] = static_cast<uint8_t*>(fields_) + bytes;
      bytes +=
          round_up(rows * weight.format.row_bytes(field, target.matrix.inputs), kFieldAlignment);
    }
    weight.read(first_row, rows, on_host);
    check(cudaMemcpyAsync(fields_, buffer_.get(), bytes, cudaMemcpyHostToDevice, stream_),
          "uploading weights");
    pack_tiles({.stream = stream_}, weight.format, on_gpu, rows, target);
  }

 private:
  void drain() { check(cudaStreamSynchronize(stream_), "uploading weights"); }

  Buffer buffer_;
  void* fields_ = nullptr;  // on the GPU, once a quantized piece has come
  cudaStream_t stream_ = nullptr;
};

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
  enqueue(target.rows, int64_t{2} * target.columns,
          [shared = std::make_shared<const WeightSource>(source), target, owner](
              Lane& lane, int first_row, int rows) {
            lane.send(*shared, first_row, target.row_range(first_row, rows));
          });
}

void WeightLoader::load(const WeightSource& source, const TilePlace& target, const Buffer& owner) {
  if (device_.only_plans()) {
    return;
  }
  int64_t row_bytes = 0;
  for (const Field field : kFields) {
    row_bytes +=
        round_up(source.quantized->format.row_bytes(field, source.columns()), kFieldAlignment);
  }
  enqueue(static_cast<int>(source.rows()), row_bytes,
          [weight = source.quantized, target, owner](Lane& lane, int first_row, int rows) {
            lane.send(*weight, first_row, rows, target.skip(first_row));
          });
}

template <class Send>
void WeightLoader::enqueue(int rows, int64_t row_bytes, const Send& send) {
  // Readers that transpose like whole bands.
  const int fitting = static_cast<int>(kPieceBytes / row_bytes);
  const int piece_rows = fitting < kBandRows ? fitting : fitting / kBandRows * kBandRows;
  SAPWOOD_CHECK(piece_rows > 0);
  const std::lock_guard lock(mutex_);
  for (int row = 0; row < rows; row += piece_rows) {
    pieces_.emplace_back([=](Lane& lane) { send(lane, row, std::min(piece_rows, rows - row)); });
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
    Piece piece;
    std::array lanes{Lane(device_), Lane(device_)};
    for (size_t turn = 0; take(piece); ++turn) {
      piece(lanes[turn % lanes.size()]);
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

}  // namespace sapwood::cuda
