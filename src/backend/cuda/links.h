// The links between ranks on GPUs. This header needs no CUDA, and a build without it has the same
// functions.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "ops/link.h"

namespace sapwood::cuda {

// The allowance that a plan makes for an NCCL link, whose true size depends on the machine.
inline constexpr int64_t kNcclBytes = int64_t{1} << 30;

struct LinkEnd {
  Mesh mesh;  // with this rank's place
  int gpu = 0;
  Comm& host;  // to the same ranks; it must outlive the link
};

struct NcclOptions {
  bool deterministic = false;
  bool is_on_one_host = true;
  std::chrono::duration<double> patience{};  // for all ranks to come
  // Ends the server, and does not return. The link lets go of the GPU once `is_failing`.
  std::function<void(const std::string& reason)> fail;
  std::function<bool()> is_failing;
};

// For threads of one process, on these GPUs. Throws a StartupError if one is out of reach.
std::unique_ptr<Link> make_peer_link(const LinkEnd& end, std::span<const int> gpus);

// Waits until all ranks of the replica have called it. Throws a StartupError if there is no NCCL.
std::unique_ptr<Link> make_nccl_link(const LinkEnd& end, const NcclOptions& options);

int64_t free_bytes(int gpu);

}  // namespace sapwood::cuda
