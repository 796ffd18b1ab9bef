#include "ops/targets.h"

#include "backend/cuda/backend.h"
#include "backend/ref/backend.h"

namespace sapwood {

Target reference_target(DType dtype) {
  return {sapwood::format("ref_{}", dtype_name(dtype)), dtype, [] { return Ok{}; },
          ref::make_backend};
}

std::vector<Target> fast_targets() {
  std::vector<Target> targets;
  targets.push_back({"cuda", DType::kBF16, [] { return cuda::probe(0); }, cuda::make_backend});
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = fast_targets();
  targets.push_back(reference_target(DType::kBF16));
  return targets;
}

}  // namespace sapwood
