// A back end on which ops are timed by themselves, and the memory of their arguments.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "ops/backend.h"

namespace sapwood {

class Workbench {
 public:
  explicit Workbench(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Backend& operator*() const { return *backend_; }
  Backend* operator->() const { return backend_.get(); }

  // Memory lives as long as the bench.
  template <class T>
  T* allocate(int64_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(backend_->allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* upload(const std::vector<T>& values, int64_t room = 0) {
    const int64_t bytes = values.size() * sizeof(T);
    std::byte* staging = buffers_.emplace_back(backend_->allocate_staging(bytes)).get();
    std::memcpy(staging, values.data(), bytes);
    T* target = allocate<T>(std::max<int64_t>(room, values.size()));
    backend_->upload(staging, target, bytes);
    return target;
  }

  Tensor zeros(DType dtype, int rows, int columns) {
    return Tensor::dense(allocate<std::byte>(int64_t{rows} * columns * element_bytes(dtype)), dtype,
                         rows, columns);
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
};

struct Trials {
  int count = 1;
  double seconds = 0.03;  // that each lasts, roughly
};

// Times ops as a captured graph, so that launching them costs what it does in a real step. Gives
// the mean of the fastest trial, after one replay to warm up.
inline double replay_seconds(Backend& backend, const std::function<void()>& enqueue,
                             const Trials& trials = {}) {
  const auto replay = backend.capture(enqueue);
  const auto fence = backend.make_fence();
  const auto seconds_each = [&](int replays) {
    const auto start = std::chrono::steady_clock::now();
    for (int count = 0; count < replays; ++count) {
      replay();
    }
    fence->place();
    fence->wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return elapsed.count() / replays;
  };
  seconds_each(1);
  const int replays = 1 + static_cast<int>(trials.seconds / seconds_each(1));
  double least = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < trials.count; ++trial) {
    least = std::min(least, seconds_each(replays));
  }
  return least;
}

}  // namespace sapwood
