// Stands in for the CUDA back end in a build that has no CUDA compiler.
#include "backend/cuda/backend.h"
#include "backend/cuda/links.h"

namespace sapwood::cuda {

Status probe(int /*device_index*/) {
  return invalid("this binary was built without CUDA");
}

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  throw StartupError("{}", probe(options.device_index).error().message);
}

// Nothing gets as far as these without a GPU.

std::unique_ptr<Link> make_peer_link(const LinkEnd& /*end*/, std::span<const int> /*gpus*/) {
  SAPWOOD_UNREACHABLE();
}

std::unique_ptr<Link> make_nccl_link(const LinkEnd& /*end*/, const NcclOptions& /*options*/) {
  SAPWOOD_UNREACHABLE();
}

int64_t free_bytes(int /*gpu*/) {
  SAPWOOD_UNREACHABLE();
}

}  // namespace sapwood::cuda
