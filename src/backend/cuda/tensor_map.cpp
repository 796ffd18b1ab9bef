#include "backend/cuda/kernels/tensor_map.h"

#include <array>

#include "backend/cuda/kernels/queue.h"
#include "base/check.h"

namespace sapwood::cuda {
namespace {

// Dimensions go from the innermost out, and all but that one have a stride.
template <size_t kRank>
CUtensorMap make_map(CUtensorMapDataType type, CUtensorMapSwizzle swizzle, const void* data,
                     const std::array<int64_t, kRank>& sizes,
                     const std::array<int64_t, kRank - 1>& stride_bytes,
                     const std::array<int32_t, kRank>& box) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, type, kRank, const_cast<void*>(data), reinterpret_cast<const cuuint64_t*>(sizes.data()),
      reinterpret_cast<const cuuint64_t*>(stride_bytes.data()),
      reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  SAPWOOD_CHECK(status == CUDA_SUCCESS);
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, int64_t rows, int columns, int64_t stride,
                            int box_rows) {
  return make_map<2>(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B, data,
                     {columns, rows}, {2 * stride}, {64, box_rows});
}

CUtensorMap make_head_map(const Tensor& rows, int head_size, int box_rows) {
  return make_map<3>(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B, rows.data,
                     {head_size, rows.columns / head_size, rows.rows},
                     {int64_t{2} * head_size, 2 * rows.stride}, {64, 1, box_rows});
}

CUtensorMap make_word_map(const void* data, int64_t rows, int words, int box_rows, int box_words) {
  return make_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE, data,
                     {words, rows}, {int64_t{8} * words}, {box_words, box_rows});
}

}  // namespace sapwood::cuda
