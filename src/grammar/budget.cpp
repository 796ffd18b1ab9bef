#include "grammar/budget.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

#include "base/check.h"

namespace sapwood {
namespace {

constexpr uint32_t kAllocationsPerClockRead = 16;

constinit thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(std::chrono::milliseconds time, int64_t bytes)
    : deadline_(std::chrono::steady_clock::now() + time), spare_bytes_(bytes) {
  SAPWOOD_CHECK(current_budget == nullptr);
  current_budget = this;
}

Budget::~Budget() {
  current_budget = nullptr;
}

void Budget::check_time() {
  if (current_budget != nullptr && std::chrono::steady_clock::now() > current_budget->deadline_) {
    throw BudgetSpent();
  }
}

void Budget::charge(size_t bytes) {
  const bool is_spent = static_cast<int64_t>(bytes) > spare_bytes_ ||
                        (++allocations_ % kAllocationsPerClockRead == 0 &&
                         std::chrono::steady_clock::now() > deadline_);
  // A second exception while the first unwinds would end the process.
  if (is_spent && std::uncaught_exceptions() == 0) {
    throw BudgetSpent();
  }
  spare_bytes_ -= static_cast<int64_t>(bytes);
}

}  // namespace sapwood

// Without a budget, these are the standard library's own. Its other forms call them.

void* operator new(size_t bytes) {
  if (sapwood::current_budget != nullptr) {
    sapwood::current_budget->charge(bytes);
  }
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) {
    throw std::bad_alloc();
  }
  return memory;
}

void operator delete(void* memory) noexcept {
  if (sapwood::current_budget != nullptr) {
    sapwood::current_budget->refund(malloc_usable_size(memory));
  }
  std::free(memory);
}

void operator delete(void* memory, size_t bytes) noexcept {
  if (sapwood::current_budget != nullptr) {
    sapwood::current_budget->refund(bytes);
  }
  std::free(memory);
}
