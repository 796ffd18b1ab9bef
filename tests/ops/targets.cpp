#include "ops/targets.h"

#include "backend/cpu/backend.h"
#include "backend/cuda/backend.h"
#include "backend/ref/backend.h"

namespace sapwood {
namespace {

Target cpu_target(cpu::InstructionSet set, DType dtype) {
  const std::string_view name = cpu::kInstructionSetNames[static_cast<int>(set)];
  const auto probe = [set, name]() -> Status {
    if (!cpu::supports(set)) {
      return invalid("this machine has no {}", name);
    }
    return Ok{};
  };
  return {sapwood::format("{}{}", name, dtype == DType::kF32 ? "_float32" : ""), dtype, probe,
          [set](const BackendOptions& options) { return cpu::make_backend_for(set, options); }};
}

}  // namespace

Target reference_target(DType dtype) {
  return {"ref", dtype, [] { return Ok{}; }, ref::make_backend};
}

std::vector<Target> cpu_targets() {
  using enum cpu::InstructionSet;
  return {cpu_target(kAvx2, DType::kF32),        cpu_target(kAvx2, DType::kBF16),
          cpu_target(kAvx512, DType::kF32),      cpu_target(kAvx512, DType::kBF16),
          cpu_target(kAvx512Bf16, DType::kBF16), cpu_target(kAmx, DType::kBF16)};
}

std::vector<Target> integer_targets() {
  using enum cpu::InstructionSet;
  return {cpu_target(kAvxVnni, DType::kBF16), cpu_target(kAvx512Vnni, DType::kBF16)};
}

std::vector<Target> fast_targets() {
  std::vector<Target> targets = cpu_targets();
  targets.push_back({"cuda", DType::kBF16, [] { return cuda::probe(0); }, cuda::make_backend});
  return targets;
}

std::vector<Target> cuda_targets() {
  std::vector<Target> targets = fast_targets();
  std::erase_if(targets, [](const Target& target) { return target.name != "cuda"; });
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = fast_targets();
  targets.push_back(reference_target(DType::kBF16));
  return targets;
}

}  // namespace sapwood
