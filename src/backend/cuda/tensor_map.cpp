#include "backend/cuda/kernels/tensor_map.h"

#include <array>

#include "backend/cuda/kernels/queue.h"
#include "base/check.h"

namespace sapwood::cuda {
namespace {

CUtensorMap make_map(CUtensorMapDataType type, CUtensorMapSwizzle swizzle, const void* data,
                     int64_t rows, int columns, cuuint64_t stride_bytes, int box_rows,
                     int box_columns) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array sizes{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const std::array box{static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 2, const_cast<void*>(data), sizes.data(), &stride_bytes, box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  SAPWOOD_CHECK(status == CUDA_SUCCESS);
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, int64_t rows, int columns, int64_t stride,
                            int box_rows) {
  return make_map(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B, data, rows, columns,
                  2 * stride, box_rows, 64);
}

CUtensorMap make_word_map(const void* data, int64_t rows, int words, int box_rows, int box_words) {
  return make_map(CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE, data, rows, words,
                  int64_t{8} * words, box_rows, box_words);
}

}  // namespace sapwood::cuda
