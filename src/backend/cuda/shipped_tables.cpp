#include "backend/cuda/shipped_tables.h"

#include <map>
#include <vector>

namespace sapwood::cuda {

std::optional<KernelTable> find_shipped_table(const std::string& device, const std::string& key) {
  // clang-format off
  static const std::map<std::string, std::vector<KernelTable::Row>> kH100 = {
      // Qwen3-Next-80B
      {"bfloat16-11of513-2048x512-gated",
       {{1, "gemv"}, {7, "128x256"}}},
      // Mixtral-8x7B
      {"bfloat16-2of8-4096x14336-gated",
       {{1, "gemv"}, {2, "128x256"}}},
      // gpt-oss-120b
      {"bfloat16-4of128-2880x2880-gated",
       {{1, "gemv"}, {10, "32x64"}, {887, "128x256"}}},
      // gpt-oss-20b
      {"bfloat16-4of32-2880x2880-gated",
       {{1, "gemv"}, {4, "128x256"}, {5, "32x64"}, {157, "128x256"}}},
      // Qwen3-30B-A3B
      {"bfloat16-8of128-2048x768-gated",
       {{1, "gemv"}, {5, "128x256"}, {7, "gemv"}, {10, "128x256"}}},
      // Qwen3-235B-A22B
      {"bfloat16-8of128-4096x1536-gated",
       {{1, "gemv"}, {4, "128x256"}}},
      // DeepSeek-V2-Lite
      {"bfloat16-8of66-2048x1408-gated",
       {{1, "gemv"}, {4, "128x256"}}},
      // GLM-4.5-Air
      {"bfloat16-9of129-4096x1408-gated",
       {{1, "gemv"}, {4, "128x256"}}},
      // DeepSeek-V3
      {"bfloat16-9of257-7168x2048-gated",
       {{1, "gemv"}, {3, "128x256"}}},
      // gpt-oss-120b in MXFP4
      {"e2m1 tiles, scales per 32-4of128-2880x2880-gated",
       {{1, "gemv"}, {7, "few-rows"}, {887, "many-rows"}}},
      // gpt-oss-20b in MXFP4
      {"e2m1 tiles, scales per 32-4of32-2880x2880-gated",
       {{1, "gemv"}, {5, "few-rows"}, {222, "many-rows"}}},
      // Qwen3-Next-80B in FP8
      {"e4m3 tiles, scales per block, 8-bit inputs-11of513-2048x512-gated",
       {{1, "gemv"}, {7, "8-bit"}, {10, "few-rows"}, {314, "8-bit"}}},
      // Qwen3-30B-A3B in FP8
      {"e4m3 tiles, scales per block, 8-bit inputs-8of128-2048x768-gated",
       {{1, "gemv"}, {7, "few-rows"}, {157, "8-bit"}}},
      // Qwen3-235B-A22B in FP8
      {"e4m3 tiles, scales per block, 8-bit inputs-8of128-4096x1536-gated",
       {{1, "gemv"}, {4, "8-bit"}, {5, "few-rows"}, {157, "8-bit"}}},
      // DeepSeek-V3 in FP8
      {"e4m3 tiles, scales per block, 8-bit inputs-9of257-7168x2048-gated",
       {{1, "gemv"}, {3, "8-bit"}, {7, "few-rows"}, {314, "8-bit"}}},
  };
  // clang-format on
  const auto found = kH100.find(key);
  if (device != "NVIDIA H100 80GB HBM3" || found == kH100.end()) {
    return std::nullopt;
  }
  return KernelTable{device, key, found->second};
}

}  // namespace sapwood::cuda
