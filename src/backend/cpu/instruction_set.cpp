#include "backend/cpu/instruction_set.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace sapwood::cpu {
namespace {

struct FeatureBits {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

// All clear on a processor that is too old to be asked.
FeatureBits extended_features(unsigned subleaf) {
  FeatureBits bits;
  __get_cpuid_count(7, subleaf, &bits.eax, &bits.ebx, &bits.ecx, &bits.edx);
  return bits;
}

// Linux lets a process use the tile registers only once it has asked for them.
bool enable_amx() {
  constexpr unsigned kTileAndBf16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return (extended_features(0).edx & kTileAndBf16) == kTileAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1U << 4;
  return (extended_features(1).eax & kAvxVnni) != 0;
}

int highest_allowed() {
  const char* name = std::getenv("SAPWOOD_CPU_ISA");
  if (name == nullptr || *name == '\0') {
    return kInstructionSetNames.size() - 1;
  }
  const auto* found = std::ranges::find(kInstructionSetNames, name);
  if (found == kInstructionSetNames.end()) {
    throw StartupError(
        "SAPWOOD_CPU_ISA is '{}'; it must be avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16 or "
        "amx",
        name);
  }
  return static_cast<int>(found - kInstructionSetNames.begin());
}

}  // namespace

bool supports(InstructionSet set) {
  switch (set) {
    case InstructionSet::kAvx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    case InstructionSet::kAvxVnni:
      return supports(InstructionSet::kAvx2) && has_avx_vnni();
    case InstructionSet::kAvx512:
      return supports(InstructionSet::kAvx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case InstructionSet::kAvx512Vnni:
      return supports(InstructionSet::kAvx512) && __builtin_cpu_supports("avx512vnni");
    case InstructionSet::kAvx512Bf16:
      return supports(InstructionSet::kAvx512Vnni) && __builtin_cpu_supports("avx512bf16");
    case InstructionSet::kAmx:
      return supports(InstructionSet::kAvx512Bf16) && enable_amx();
  }
  SAPWOOD_UNREACHABLE();
}

InstructionSet best_instruction_set() {
  for (int index = highest_allowed(); index >= 0; --index) {
    if (supports(static_cast<InstructionSet>(index))) {
      return static_cast<InstructionSet>(index);
    }
  }
  throw StartupError(
      "this processor lacks AVX2 and FMA, which the CPU back end needs; --device ref runs without "
      "them, slowly");
}

}  // namespace sapwood::cpu
