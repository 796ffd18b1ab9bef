#include "text/template/jinja/budget.h"

#include "base/check.h"
#include "text/template/jinja/error.h"

namespace sapwood::jinja {
namespace {

constexpr size_t kBytesPerStep = 64;

thread_local Budget* current = nullptr;

[[noreturn]] void exceed(int64_t limit, const char* unit) {
  throw TemplateError(TemplateError::Cause::kLimit,
                      format("rendering exceeds the limit of {} {}", limit, unit));
}

}  // namespace

Budget::Budget(const Limits& limits) : limits(limits) {
  SAPWOOD_CHECK(current == nullptr);
  current = this;
}

Budget::~Budget() {
  current = nullptr;
}

void spend_steps(size_t steps) {
  if (current == nullptr) {
    return;
  }
  if (steps > current->limits.steps - current->steps) {
    exceed(current->limits.steps, "steps");
  }
  current->steps += steps;
}

void spend_bytes(size_t bytes) {
  spend_steps(1 + bytes / kBytesPerStep);
}

void check_text_size(size_t bytes) {
  if (current != nullptr && bytes > current->limits.text_bytes) {
    exceed(current->limits.text_bytes, "bytes of text");
  }
}

void check_memory(size_t bytes) {
  if (current != nullptr && bytes > current->limits.memory_bytes - current->memory_bytes) {
    exceed(current->limits.memory_bytes, "bytes of memory");
  }
}

MemoryCharge::MemoryCharge(size_t bytes) : budget_(current), bytes_(bytes) {
  check_memory(bytes);
  spend_bytes(bytes);
  if (budget_ != nullptr) {
    budget_->memory_bytes += bytes_;
  }
}

MemoryCharge::~MemoryCharge() {
  if (budget_ != nullptr) {
    budget_->memory_bytes -= bytes_;
  }
}

Nesting::Nesting() {
  if (current == nullptr) {
    return;
  }
  spend_steps(1);
  if (current->depth == current->limits.depth) {
    exceed(current->limits.depth, "levels of recursion");
  }
  ++current->depth;
}

Nesting::~Nesting() {
  if (current != nullptr) {
    --current->depth;
  }
}

}  // namespace sapwood::jinja
