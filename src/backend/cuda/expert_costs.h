// Picks the kernels for a layer of experts from the token count, which is all that the host knows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/moe.h"
#include "format/kernel_table.h"

namespace sapwood::cuda {

// What a layer's choice of kernel depends on.
struct ExpertShape {
  std::string weight_format;
  int experts = 0;
  int slots = 0;
  int width = 0;
  int inner_width = 0;
  bool gated = false;
  int layer_experts = 0;  // as in ExpertsSpec

  static ExpertShape of(const ExpertsSpec& spec, std::string weight_format);
  std::string key() const;
};

// The user's table for a layer, or else the one shipped, or else none: then its cost model decides.
class ExpertTable : public Tunable {
 public:
  ExpertTable(Context& context, const ExpertShape& shape);
  virtual ~ExpertTable() = default;

  std::string key() const final { return key_; }
  void force(const std::string& kernel) final;

  // "tuned", "shipped" or "modeled"
  const char* origin() const { return origin_; }

 protected:
  // Null if there is no table.
  const std::string* listed_kernel(int tokens) const;

 private:
  std::string key_;
  std::optional<KernelTable> table_;
  const char* origin_ = "modeled";
};

// Among the kernels for bfloat16.
class TileChoice final : public ExpertTable {
 public:
  TileChoice(Context& context, const ExpertsSpec& spec, const ExpertLayer& layer);

  // The tile size that should be fastest if tokens spread evenly, or none if `expert_gemv` is
  // faster.
  std::optional<TileSize> choose(int tokens) const;

  std::vector<std::string> candidates(int tokens) const override;

 private:
  std::vector<std::optional<TileSize>> usable(int tokens) const;

  Context& context_;
  const ExpertLayer& layer_;
};

}  // namespace sapwood::cuda
