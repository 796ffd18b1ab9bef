// One or more projections of the same input, run as a single product.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layers/adapted.h"
#include "layers/builder.h"
#include "layers/gathered_inputs.h"
#include "layers/residual.h"
#include "layers/step.h"

namespace sapwood {

struct LinearSettings {
  // The module that stores each projection, or one module that stores them all, stacked.
  std::vector<std::string> modules;
  int inputs = 0;
  std::vector<int> outputs;  // of each projection
  Sharding sharding;
  bool bias = false;
  Gate gate = Gate::kNone;
};

// Modules whose tensors each hold several parts along their first dimension, and the order in which
// a layer wants those parts.
struct StackedModules {
  struct Module {
    std::string name;
    std::vector<int> sizes;
    int rounds = 1;  // each stores an equal share of every part in turn, and ranks divide them
    Sharding sharding = Sharding::by_outputs();  // of each part, if there is one round
  };

  // Slices of each module's tensor called `name`, whose other dimensions are `rest`.
  std::vector<WeightSource> find(const Builder& builder, std::string_view name,
                                 const Shape& rest) const;

  std::vector<Module> modules;
  std::vector<int> order;  // counts the parts of all modules; empty: as they are listed
};

std::vector<float> concatenate(const std::vector<WeightSource>& parts);

class Linear;

class PendingProduct final : public Pending {
 public:
  PendingProduct(const Linear& linear, Tensor input, Norm norm = {})
      : linear_(linear), input_(input), norm_(norm) {}

  void finish(Step& step, Tensor output, bool accumulate) const override;

 private:
  const Linear& linear_;
  Tensor input_;
  Norm norm_;
};

class Linear {
 public:
  Linear(const Builder& builder, const LinearSettings& settings);
  // Columns of zeros follow the last part where needed, so that every row of the output is aligned.
  Linear(const Builder& builder, const StackedModules& stored, int inputs, bool bias);

  // On this rank.
  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }

  // Opens a sublayer. Returns the projections side by side, or their gated product.
  Tensor operator()(Step& step, const Normed& input) const;

  // The same, into `output`.
  void write(Step& step, const Normed& input, Tensor output) const;

  // Closes a sublayer.
  PendingProduct deferred(Tensor input, Norm norm = {}) const { return {*this, input, norm}; }

  // Promises that each output goes straight to `next`, and to nothing else.
  void feed_only(Linear& next);
  // The same promise for the outputs of an op that comes before.
  void take_only_from(Op& producer);

 private:
  friend PendingProduct;

  void run(Step& step, const LinearArguments& arguments) const;
  void bind(const Builder& builder, MatrixSpec matrix, const std::vector<float>& bias,
            const std::vector<std::string>& modules);

  std::unique_ptr<LinearOp> op_;
  int inputs_ = 0;
  int outputs_ = 0;
  AdaptedProduct adapted_;
  std::optional<GatheredInputs> gathered_;
};

}  // namespace sapwood
