// The kernels for AVX2: Haswell, Zen and later.
#define SAPWOOD_ISA avx2
#define SAPWOOD_ISA_FEATURES "avx2,fma,f16c"  // every processor with the first two has the third
#define SAPWOOD_ISA_LANES 8

#include "backend/cpu/kernels/integer_product.h"
#include "backend/cpu/kernels/table.h"

namespace sapwood::cpu {

using namespace avx2;

const Kernels kAvx2Float32 = kernels_of<VectorUnit<FloatArithmetic<FloatBlocks>>>("AVX2");
const Kernels kAvx2Bf16 = kernels_of<VectorUnit<FloatArithmetic<PairBlocks>>>("AVX2");
const QuantizedKernels kAvx2Integers = integer_kernels("AVX2");

}  // namespace sapwood::cpu
