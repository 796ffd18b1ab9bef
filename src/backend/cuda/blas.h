// Matrix products through cuBLASLt. The library is large and optional, so it is opened at run time,
// on another thread, while the weights load.
#pragma once

#include <future>
#include <memory>

#include "backend/cuda/device.h"
#include "format/tensor.h"

namespace sapwood::cuda {

class Blas {
 public:
  static constexpr int64_t kWorkspaceBytes = 32 << 20;

  explicit Blas(Device& device);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Throws a StartupError if the library cannot be used.
  void finish_opening();

  // output = input * weights^T, plus the old output if `accumulate`. The operands are bfloat16.
  void multiply(Tensor input, Tensor weights, Tensor output, bool accumulate);
  // The same, plus a row of the output's type. False if the library has no kernel for that.
  bool multiply(Tensor input, Tensor weights, const void* bias, Tensor output, bool accumulate);

 private:
  class Library;

  Device& device_;
  Buffer workspace_;
  std::future<std::unique_ptr<Library>> opening_;
  std::unique_ptr<Library> library_;
};

}  // namespace sapwood::cuda
