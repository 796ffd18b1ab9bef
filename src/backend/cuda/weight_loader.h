// Streams weights to the GPU. Reading a file into pinned memory is several times slower than the
// link, so many threads do it, each filling one buffer while its other is in flight.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/tiles.h"
#include "format/tensor.h"
#include "format/weight.h"

namespace sapwood::cuda {

class WeightLoader {
 public:
  explicit WeightLoader(const Device& device) : device_(device) {}
  WeightLoader(const WeightLoader&) = delete;
  WeightLoader& operator=(const WeightLoader&) = delete;
  ~WeightLoader();

  // Starts to fill `target`, which is bfloat16 and lies in `owner`, on the GPU or offloaded.
  void load(const WeightSource& source, Tensor target, const Buffer& owner);
  // The same for the codes and scales of a quantized source, which the GPU packs into tiles.
  void load(const WeightSource& source, const TilePlace& target, const Buffer& owner);

  // Waits for all weights, and throws what reading them threw.
  void finish();

 private:
  class Lane;
  using Piece = std::function<void(Lane&)>;

  // Cuts `rows` into pieces, and has a worker call `send(lane, first_row, rows)` for each.
  template <class Send>
  void enqueue(int rows, int64_t row_bytes, const Send& send);
  void work();
  bool take(Piece& piece);
  void join();

  const Device& device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Piece> pieces_;
  bool closed_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace sapwood::cuda
