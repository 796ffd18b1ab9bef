// A queue beside the back end's own, which moves cache pages between the device and host memory
// while steps run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "format/pool_shape.h"

namespace sapwood {

enum class CopyMethod : uint8_t {
  kDirect,  // by the copy engine, with a command for each run of neighbouring pieces
  kKernel,  // by a kernel that reaches into host memory
};

struct PagePair {
  int32_t source = 0;
  int32_t target = 0;
};

// Some layers of one plane, for some pages.
struct PlaneCopy {
  PlaneMemory source;
  PlaneMemory target;
  int first_layer = 0;
  int layers = 0;
  std::span<const PagePair> pages;
};

// A point in a copy queue. Each kind of waiting is for all that was queued before the last `place`.
class CopyMark {
 public:
  virtual ~CopyMark() = default;
  virtual void place() = 0;
  virtual void wait() const = 0;        // blocks the caller, which may be any thread
  virtual void hold_steps() const = 0;  // holds back what the back end is given from now on
};

class CopyQueue {
 public:
  // Waits for the copies.
  virtual ~CopyQueue() = default;

  // Lets the device's queues reach one slab of host memory, for as long as the result lives. It is
  // slow, and any thread may call it. Throws a StartupError.
  virtual std::shared_ptr<void> pin(std::span<std::byte> slab) const = 0;

  virtual void copy(const PlaneCopy& copy) = 0;
  virtual std::unique_ptr<CopyMark> make_mark() = 0;
  // Holds back later copies until a mark of another queue is reached.
  virtual void await(const CopyMark& mark) = 0;
};

}  // namespace sapwood
