// The instruction sets that kernels are compiled for, and which of them this processor runs.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace sapwood::cpu {

// Each includes the ones before it, except that AVX-512 does not imply AVX-VNNI.
enum class InstructionSet : uint8_t { kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx };

// As SAPWOOD_CPU_ISA spells them.
constexpr std::array<std::string_view, 6> kInstructionSetNames = {
    "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"};

// Whether both the processor and the operating system do.
bool supports(InstructionSet set);

// The best one, up to that named by the environment variable SAPWOOD_CPU_ISA. Throws a StartupError
// if there is none, or if the name is unknown.
InstructionSet best_instruction_set();

}  // namespace sapwood::cpu
