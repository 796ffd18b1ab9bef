// The part of NCCL's interface that is used, which has not changed since release 2.18. The library
// is large and optional, so it is opened at run time, and the build needs none of its files.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

namespace sapwood::cuda {

struct Nccl {
  struct Communicator;
  using UniqueId = std::array<char, 128>;

  enum class Result : int { kSuccess = 0 };
  enum class Type : int { kByte = 1, kFloat = 7 };
  enum class Reduction : int { kSum = 0 };

  // Throws a StartupError. Within one host, NCCL is told to listen on loopback only.
  static const Nccl& open(bool is_on_one_host);

  int version = 0;  // 22809 for 2.28.9
  Result (*get_unique_id)(UniqueId*) = nullptr;
  Result (*init_rank)(Communicator**, int ranks, UniqueId, int rank) = nullptr;
  Result (*split)(Communicator*, int colour, int key, Communicator**, void* config) = nullptr;
  Result (*abort)(Communicator*) = nullptr;
  Result (*get_async_error)(Communicator*, Result*) = nullptr;
  const char* (*error_string)(Result) = nullptr;
  const char* (*last_error)(Communicator*) = nullptr;
  Result (*all_reduce)(const void*, void*, size_t, Type, Reduction, Communicator*,
                       cudaStream_t) = nullptr;
  Result (*send)(const void*, size_t, Type, int peer, Communicator*, cudaStream_t) = nullptr;
  Result (*receive)(void*, size_t, Type, int peer, Communicator*, cudaStream_t) = nullptr;
  Result (*group_start)() = nullptr;
  Result (*group_end)() = nullptr;
};

}  // namespace sapwood::cuda
