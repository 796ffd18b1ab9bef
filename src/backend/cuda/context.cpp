#include "backend/cuda/context.h"

#include "backend/cuda/kernels/step.h"

namespace sapwood::cuda {

Context::Context(const BackendOptions& given)
    : options(given), device(given), blas(device), loader(device) {
  decode_parts.require(decode_part_count(options.max_rows) * sizeof(DecodePart));
}

const void* Context::load_bytes(std::span<const std::byte> bytes) {
  const Buffer& buffer = constants.emplace_back(device.allocate_piece(bytes.size()));
  if (!device.only_plans()) {
    // From pageable memory, the bytes have been taken by the time this returns.
    check(cudaMemcpyAsync(buffer.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                          queue().stream),
          "uploading weights");
  }
  return buffer.get();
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
