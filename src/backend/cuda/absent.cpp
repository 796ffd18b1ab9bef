// Stands in for the CUDA back end in a build that has no CUDA compiler.
#include "backend/cuda/backend.h"

namespace sapwood::cuda {

Status probe(int /*device_index*/) {
  return invalid("this binary was built without CUDA");
}

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  throw StartupError("{}", probe(options.device_index).error().message);
}

}  // namespace sapwood::cuda
