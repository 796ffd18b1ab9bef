#include "backend/cuda/gpus.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/error.h"

namespace sapwood::cuda {
namespace {

struct Row {
  std::string_view name;
  int generation;
  int multiprocessors;
  int shared_kib;      // of one block
  int64_t memory_mib;  // as CUDA reports it, which is less than the label says
};

constexpr Row kRows[] = {
    {"A100-40GB", 8, 108, 163, 40'300}, {"A100-80GB", 8, 108, 163, 81'000},
    {"L4", 8, 58, 99, 22'500},          {"L40S", 8, 142, 99, 45'400},
    {"RTX-4090", 8, 128, 99, 24'000},   {"H100", 9, 132, 227, 81'000},
    {"H200", 9, 132, 227, 143'100},     {"B200", 10, 148, 227, 182'600},
    {"RTX-5090", 12, 170, 99, 32'100},
};

// The driver's context grows with the number of threads that the GPU can run at once.
constexpr int64_t kContextMibPerMultiprocessor = 4;

bool same_letter(unsigned char left, unsigned char right) {
  return std::tolower(left) == std::tolower(right);
}

}  // namespace

GpuModel find_gpu_model(std::string_view name) {
  std::vector<std::string> names;
  for (const Row& row : kRows) {
    if (std::ranges::equal(row.name, name, same_letter)) {
      const int64_t context_mib = kContextMibPerMultiprocessor * row.multiprocessors;
      return {.name = sapwood::format("NVIDIA {}", row.name),
              .queue = {.generation = row.generation,
                        .multiprocessors = row.multiprocessors,
                        .max_shared_bytes = row.shared_kib << 10},
              .total_bytes = row.memory_mib << 20,
              .free_bytes = (row.memory_mib - context_mib) << 20};
    }
    names.emplace_back(row.name);
  }
  throw StartupError(
      "--gpu must be one of {}, not '{}'; for another, name the nearest and add --memory-gb",
      join(names, ", "), name);
}

}  // namespace sapwood::cuda
