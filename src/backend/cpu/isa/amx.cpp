// The kernels for AMX: Sapphire Rapids and later.
#define SAPWOOD_ISA amx
#define SAPWOOD_ISA_FEATURES \
  "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16"
#define SAPWOOD_ISA_LANES 16

#include "backend/cpu/kernels/matrix_unit.h"
#include "backend/cpu/kernels/table.h"

namespace sapwood::cpu {

using namespace amx;

const Kernels kAmxBf16 = kernels_of<MatrixUnit>("AMX");

}  // namespace sapwood::cpu
