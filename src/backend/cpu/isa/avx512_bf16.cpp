// The kernels for AVX-512 BF16: Zen 4 and later.
#define SAPWOOD_ISA avx512_bf16
#define SAPWOOD_ISA_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define SAPWOOD_ISA_LANES 16

#include "backend/cpu/kernels/pair_arithmetic.h"
#include "backend/cpu/kernels/table.h"

namespace sapwood::cpu {

using namespace avx512_bf16;

const Kernels kAvx512DotBf16 = kernels_of<VectorUnit<PairArithmetic>>("AVX-512 BF16");

}  // namespace sapwood::cpu
