// What one render may spend. Nearly every operation on a value costs something, so the budget is
// found through the thread rather than passed to each. Outside a render, nothing is counted.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sapwood::jinja {

struct Limits {
  // A step is a node of the syntax tree, an item visited, or 64 bytes copied or searched.
  int64_t steps = 50'000'000;
  int64_t text_bytes = int64_t{128} << 20;  // of the output, and of any one string
  int64_t memory_bytes = int64_t{1} << 30;  // of all values alive at once
  int depth = 1000;                         // of nested evaluation, macro calls included
};

// Governs its thread for as long as it lives, and must outlive the values made meanwhile.
struct Budget {
  explicit Budget(const Limits& limits);
  Budget(const Budget&) = delete;
  ~Budget();

  const Limits limits;
  int64_t steps = 0;
  int64_t memory_bytes = 0;
  int depth = 0;
};

// Each of these throws a TemplateError at its limit.
void spend_steps(size_t steps);
void spend_bytes(size_t bytes);
void check_text_size(size_t bytes);
void check_memory(size_t bytes);  // before a large allocation

// Counts memory for as long as it lives.
class MemoryCharge {
 public:
  explicit MemoryCharge(size_t bytes);
  MemoryCharge(const MemoryCharge&) = delete;
  ~MemoryCharge();

 private:
  Budget* budget_;
  size_t bytes_;
};

// One step, and one level of recursion for as long as it lives.
class Nesting {
 public:
  Nesting();
  Nesting(const Nesting&) = delete;
  ~Nesting();
};

}  // namespace sapwood::jinja
