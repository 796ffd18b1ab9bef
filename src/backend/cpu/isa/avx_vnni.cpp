// Integer products for AVX-VNNI: Alder Lake and later, which have no AVX-512.
#define SAPWOOD_ISA avx_vnni
#define SAPWOOD_ISA_FEATURES "avx2,fma,f16c,avxvnni"
#define SAPWOOD_ISA_LANES 8
#define SAPWOOD_ISA_VNNI

#include "backend/cpu/kernels/integer_product.h"

namespace sapwood::cpu {

const QuantizedKernels kAvxVnniIntegers = avx_vnni::integer_kernels("AVX-VNNI");

}  // namespace sapwood::cpu
