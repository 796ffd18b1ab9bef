// Measures the kernels that a model's experts can run on. Everything here throws a StartupError.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "engine/setup/setup.h"
#include "format/kernel_table.h"
#include "layers/model.h"

namespace sapwood {

struct Tuning {
  struct Time {
    std::string kernel;
    double seconds = 0;
  };

  struct Batch {
    // The first kernel, unless another beats it by more than the noise of a measurement.
    const Time& best() const;

    int tokens = 0;
    std::vector<Time> times;  // the cost model's favorite first
  };

  // Between two batches, a token count takes the kernel of the nearer one by ratio.
  KernelTable table() const;

  std::string device;
  std::string key;
  std::vector<Batch> batches;  // rising
};

// One for each different layer of experts that has a choice. The device holds only one layer at a
// time, so the model need not fit it.
std::vector<Tuning> tune_experts(const Setup& setup, const ModelFactory& build,
                                 const Checkpoint& weights);

}  // namespace sapwood
