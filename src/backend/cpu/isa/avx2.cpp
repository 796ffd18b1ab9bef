// The kernels for AVX2: Haswell, Zen and later.
#define SAPWOOD_ISA avx2
#define SAPWOOD_ISA_FEATURES "avx2,fma"
#define SAPWOOD_ISA_LANES 8

#include "backend/cpu/kernels/table.h"

namespace sapwood::cpu {

using namespace avx2;

const Kernels kAvx2Float32 = kernels_of<VectorUnit<FloatArithmetic<FloatBlocks>>>("AVX2");
const Kernels kAvx2Bf16 = kernels_of<VectorUnit<FloatArithmetic<PairBlocks>>>("AVX2");

}  // namespace sapwood::cpu
