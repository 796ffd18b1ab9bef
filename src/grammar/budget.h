// Limits the time and memory of work that cannot be cancelled.
//
// A small grammar can cost XGrammar without bound, and it has no way to be interrupted. But it
// allocates all the time, so `operator new` is where a thread finds that its budget is spent.
#pragma once

#include <chrono>
#include <cstdint>
#include <new>

namespace sapwood {

class BudgetSpent : public std::bad_alloc {
 public:
  const char* what() const noexcept override { return "it takes too much time or memory"; }
};

// While one lives, its thread's allocations throw BudgetSpent past either limit. They do not nest.
class Budget {
 public:
  Budget(std::chrono::milliseconds time, int64_t bytes);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // For work that may run long without allocating. Does nothing on a thread with no budget.
  static void check_time();

  // For the allocation functions.
  void charge(size_t bytes);
  void refund(size_t bytes) { spare_bytes_ += static_cast<int64_t>(bytes); }

 private:
  std::chrono::steady_clock::time_point deadline_;
  int64_t spare_bytes_;
  uint32_t allocations_ = 0;
};

}  // namespace sapwood
