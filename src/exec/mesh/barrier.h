// Where a fixed number of threads wait for each other, again and again, often microseconds apart.
#pragma once

#include <atomic>
#include <cstdint>

namespace sapwood {

class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}

  // Spins for a moment, and then sleeps. All see afterwards what any wrote before.
  void meet();

 private:
  const int threads_;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<uint32_t> round_ = 0;
};

}  // namespace sapwood
