// A view of activations. Batches are ragged and token-major, so every activation is a matrix with
// one row for each token. The view owns nothing and does no arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/check.h"
#include "format/dtype.h"

namespace sapwood {

struct Tensor {
  void* data = nullptr;  // in the back end's memory
  DType dtype = DType::kF32;
  int rows = 0;
  int columns = 0;
  int64_t stride = 0;  // elements from one row to the next

  static Tensor dense(void* data, DType dtype, int rows, int columns) {
    return {data, dtype, rows, columns, columns};
  }

  // Of its values, without the gaps between rows.
  int64_t bytes() const { return int64_t{rows} * columns * element_bytes(dtype); }

  template <class T = std::byte>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data) +
                                index * stride * element_bytes(dtype));
  }

  Tensor row_range(int first, int count) const {
    SAPWOOD_CHECK(first >= 0 && count >= 0 && first + count <= rows);
    return {address_of(first * stride), dtype, count, columns, stride};
  }

  Tensor column_range(int first, int count) const {
    SAPWOOD_CHECK(first >= 0 && count >= 0 && first + count <= columns);
    return {address_of(first), dtype, rows, count, stride};
  }

  // The tensors of a dry run have no memory, and neither have their parts.
  void* address_of(int64_t element) const {
    return data == nullptr ? nullptr : row(0) + element * element_bytes(dtype);
  }
};

}  // namespace sapwood
