// Integer products for AVX-512 VNNI: Cascade Lake, Zen 4 and later.
#define SAPWOOD_ISA avx512_vnni
#define SAPWOOD_ISA_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define SAPWOOD_ISA_LANES 16
#define SAPWOOD_ISA_VNNI

#include "backend/cpu/kernels/integer_product.h"

namespace sapwood::cpu {

const QuantizedKernels kAvx512VnniIntegers = avx512_vnni::integer_kernels("AVX-512 VNNI");

}  // namespace sapwood::cpu
