// Picks a kernel for a layer of experts from the token count, which is all that the host knows.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/cuda/context.h"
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

// Takes the kernel that the table lists, if it can run the batch.
template <class Kernel>
class KernelChoice final : public ExpertTable {
 public:
  // Gives the kernels that can run so many tokens, the cost model's choice first.
  using Usable = std::function<std::vector<Kernel>(int tokens)>;
  using NameOf = std::string (*)(Kernel);  // as tables have it

  KernelChoice(Context& context, const ExpertShape& shape, Usable usable, NameOf name_of)
      : ExpertTable(context, shape), usable_(std::move(usable)), name_of_(name_of) {}

  Kernel choose(int tokens) const {
    const std::vector<Kernel> kernels = usable_(tokens);
    const std::string* listed = listed_kernel(tokens);
    const auto found =
        listed != nullptr ? std::ranges::find(kernels, *listed, name_of_) : kernels.end();
    return found != kernels.end() ? *found : kernels.front();
  }

  std::vector<std::string> candidates(int tokens) const override {
    const std::vector<Kernel> kernels = usable_(tokens);
    std::vector<std::string> names(kernels.size());
    std::ranges::transform(kernels, names.begin(), name_of_);
    return names;
  }

 private:
  Usable usable_;
  NameOf name_of_;
};

}  // namespace sapwood::cuda
