#include "backend/cuda/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include "base/error.h"
#include "base/fatal.h"

namespace sapwood::cuda {
namespace {

void* open_library() {
  // The loader's own search comes first, then the toolkit that built us, then the usual place.
  for (const char* folder : {"", SAPWOOD_CUDA_LIBRARIES "/", "/usr/local/cuda/lib64/"}) {
    if (void* library = dlopen(sapwood::format("{}libcublasLt.so.13", folder).c_str(), RTLD_LAZY)) {
      return library;
    }
  }
  throw StartupError(
      "cannot find libcublasLt.so.13; install cuBLAS for CUDA 13, add its folder to "
      "LD_LIBRARY_PATH, or pass --device cpu");
}

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    exit_at_once(sapwood::format("cuBLASLt failed with status {}", static_cast<int>(status)));
  }
}

// The largest power of two, up to 256, that divides the address.
uint32_t alignment_of(const void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data) | 256;
  return address & -address;
}

}  // namespace

// cuBLAS is column-major, so it computes output^T = weights * input^T.
class Blas::Library {
 public:
  Library() {
    if (const cublasStatus_t status = cublasLtCreate_(&handle_); status != CUBLAS_STATUS_SUCCESS) {
      throw StartupError("cuBLASLt did not start: status {}", static_cast<int>(status));
    }
    check_blas(cublasLtMatmulDescInit_internal_(&operation_, sizeof(operation_), CUBLAS_COMPUTE_32F,
                                                CUDA_R_32F));
    describe(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    check_blas(cublasLtMatmulPreferenceInit_internal_(&preference_, sizeof(preference_)));
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    // Split sums meet in float32, never in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() { cublasLtDestroy_(handle_); }

  bool multiply(Tensor input, Tensor weights, const void* bias, Tensor output, bool accumulate,
                void* workspace, cudaStream_t stream) {
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE,
             bias != nullptr ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    auto left = layout_of(weights);
    auto right = layout_of(input);
    auto result = layout_of(output);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(input.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(output.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(output.data));
    // The library remembers its choices.
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic_(
        handle_, &operation_, &left, &right, &result, &result, &preference_, 1, &choice, &found);
    if (bias != nullptr && (status != CUBLAS_STATUS_SUCCESS || found == 0)) {
      return false;
    }
    check_blas(status);
    SAPWOOD_CHECK(found == 1);
    const float one = 1;
    const float kept = accumulate ? 1 : 0;
    check_blas(cublasLtMatmul_(handle_, &operation_, &one, weights.data, &left, input.data, &right,
                               &kept, output.data, &result, output.data, &result, &choice.algo,
                               workspace, kWorkspaceBytes, stream));
    return true;
  }

 private:
  template <class Function>
  Function* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) {
      throw StartupError("libcublasLt.so.13 lacks {}", name);
    }
    return reinterpret_cast<Function*>(function);
  }

  void describe(cublasLtMatmulDescAttributes_t attribute, auto value) {
    check_blas(cublasLtMatmulDescSetAttribute_(&operation_, attribute,
                                               static_cast<const void*>(&value), sizeof(value)));
  }

  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(
        cublasLtMatmulPreferenceSetAttribute_(&preference_, attribute, &value, sizeof(value)));
  }

  cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& matrix) const {
    cublasLtMatrixLayoutOpaque_t layout{};
    const cudaDataType type = matrix.dtype == DType::kF32 ? CUDA_R_32F : CUDA_R_16BF;
    check_blas(cublasLtMatrixLayoutInit_internal_(&layout, sizeof(layout), type, matrix.columns,
                                                  matrix.rows, matrix.stride));
    return layout;
  }

  void* library_ = open_library();
#define SAPWOOD_IMPORT(name) decltype(&(name)) name##_ = find<decltype(name)>(#name)
  SAPWOOD_IMPORT(cublasLtCreate);
  SAPWOOD_IMPORT(cublasLtDestroy);
  SAPWOOD_IMPORT(cublasLtMatmul);
  SAPWOOD_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  SAPWOOD_IMPORT(cublasLtMatmulDescInit_internal);
  SAPWOOD_IMPORT(cublasLtMatmulDescSetAttribute);
  SAPWOOD_IMPORT(cublasLtMatmulPreferenceInit_internal);
  SAPWOOD_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  SAPWOOD_IMPORT(cublasLtMatrixLayoutInit_internal);
#undef SAPWOOD_IMPORT

  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatmulPreferenceOpaque_t preference_{};
};

Blas::Blas(Device& device) : device_(device), workspace_(device.allocate(kWorkspaceBytes)) {
  if (device.only_plans()) {
    return;
  }
  opening_ = std::async(std::launch::async, [&device] {
    device.select();
    return std::make_unique<Library>();
  });
}

Blas::~Blas() = default;

void Blas::finish_opening() {
  library_ = opening_.get();
}

void Blas::multiply(Tensor input, Tensor weights, Tensor output, bool accumulate) {
  multiply(input, weights, /*bias=*/nullptr, output, accumulate);
}

bool Blas::multiply(Tensor input, Tensor weights, const void* bias, Tensor output,
                    bool accumulate) {
  return library_->multiply(input, weights, bias, output, accumulate, workspace_.get(),
                            device_.queue().stream);
}

}  // namespace sapwood::cuda
