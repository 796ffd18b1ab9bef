// An op is a description bound to a kernel at load time. Running one only enqueues work: it never
// allocates, waits or reads device data on the host, so that it can be captured in a graph.
#pragma once

#include <string>

namespace sapwood {

class Op {
 public:
  Op() = default;
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op() = default;

  // The kernels that were chosen, for people to read.
  virtual std::string kernels() const = 0;
};

}  // namespace sapwood
