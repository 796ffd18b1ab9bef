#include "backend/cuda/context.h"

#include "backend/cuda/kernels/step.h"

namespace sapwood::cuda {

Context::Context(const BackendOptions& given)
    : options(given), device(given), blas(device), loader(device) {
  decode_parts.require(decode_part_count(options.max_rows) * sizeof(DecodePart));
}

const float* Context::load_floats(std::span<const float> values) {
  const Buffer& buffer = constants.emplace_back(device.allocate_piece(values.size_bytes()));
  if (!device.only_plans()) {
    // From pageable memory, the values have been taken by the time this returns.
    check(cudaMemcpyAsync(buffer.get(), values.data(), values.size_bytes(), cudaMemcpyHostToDevice,
                          queue().stream),
          "uploading weights");
  }
  return reinterpret_cast<const float*>(buffer.get());
}

void Context::finish_loading() {
  for (auto& [name, memory] : scratch) {
    memory.allocate(device);
    if (memory.bytes() > 0) {
      workspaces.push_back({name, memory.bytes()});
    }
  }
  workspaces.push_back({"cuBLASLt", Blas::kWorkspaceBytes});
  int64_t other_bytes = device.memory().allocated_bytes - device.weight_bytes();
  for (const MemoryUse& workspace : workspaces) {
    other_bytes -= workspace.bytes;
  }
  workspaces.push_back({"op state and rounding", other_bytes});
  if (!device.only_plans()) {
    loader.finish();
    blas.finish_opening();
    check(cudaStreamSynchronize(queue().stream), "loading weights");
  }
}

}  // namespace sapwood::cuda
