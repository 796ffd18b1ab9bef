// The kernels for AVX-512: Skylake to Ice Lake, and float32 on all that came later.
#define SAPWOOD_ISA avx512
#define SAPWOOD_ISA_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl"
#define SAPWOOD_ISA_LANES 16

#include "backend/cpu/kernels/integer_product.h"
#include "backend/cpu/kernels/table.h"

namespace sapwood::cpu {

using namespace avx512;

const Kernels kAvx512Float32 = kernels_of<VectorUnit<FloatArithmetic<FloatBlocks>>>("AVX-512");
const Kernels kAvx512Bf16 = kernels_of<VectorUnit<FloatArithmetic<PairBlocks>>>("AVX-512");
const QuantizedKernels kAvx512Integers = integer_kernels("AVX-512");

}  // namespace sapwood::cpu
