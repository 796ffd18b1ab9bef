// What a product offers to the op before it, if it multiplies large batches as 8-bit codes.
#pragma once

#include "backend/cuda/kernels/rounded_rows.h"

namespace sapwood::cuda {

class RoundingProduct {
 public:
  // From now on, the product leaves the rounding of its inputs to the caller, if there is any.
  virtual void leave_rounding() = 0;

  // Where the product then looks for so many rows. Empty if it takes them in bfloat16.
  virtual RoundedRows handed_rows(int rows) const = 0;

 protected:
  ~RoundingProduct() = default;
};

}  // namespace sapwood::cuda
