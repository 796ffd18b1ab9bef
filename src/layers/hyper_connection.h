// The boundary between a sublayer and a residual of several streams:
//
//   stream.add(connection(step, stream, input_norm, attention));
//
// The sublayer reads one weighted sum of the streams. Each stream then becomes a weighted sum of
// all of them and of the sublayer's output. Every token has weights of its own.
#pragma once

#include <memory>
#include <string>

#include "layers/residual.h"

namespace sapwood {

struct HyperConnectionSettings {
  int width = 0;           // of one stream
  StreamWeightsSpec spec;  // but for its weights
  float norm_epsilon = 0;
};

template <class SublayerOutput>
class PendingMix final : public Pending {
 public:
  PendingMix(const StreamMixOp& op, const StreamMixArguments& arguments, SublayerOutput sublayer)
      : op_(op), arguments_(arguments), sublayer_(std::move(sublayer)) {}

  // The mix includes the streams as they were, so it can only be added to them.
  void finish(Step& step, Tensor output, bool accumulate) const override {
    SAPWOOD_CHECK(accumulate && output.data == arguments_.output.data);
    sublayer_.sum(step, arguments_.extra, /*accumulate=*/false);
    step.run(op_, arguments_);
  }
  // Ranks meet ahead of the mix.
  void sum(Step& step, Tensor output, bool accumulate) const override {
    finish(step, output, accumulate);
  }

 private:
  const StreamMixOp& op_;
  StreamMixArguments arguments_;
  SublayerOutput sublayer_;
};

class HyperConnection {
 public:
  // The tensors are `<name>_fn`, `<name>_base` and `<name>_scale`.
  HyperConnection(const Builder& builder, const std::string& name,
                  const HyperConnectionSettings& settings);

  template <class Sublayer>
  auto operator()(Step& step, const Residual& stream, const Norm& norm,
                  const Sublayer& sublayer) const {
    const Tensor input = step.floats(settings_.width);
    const StreamMixArguments writing = read(step, stream.rows(), input);
    return PendingMix(*mix_, writing, sublayer(step, Normed{input, norm}));
  }

 private:
  // Fills `input`, and returns the mix that closes the sublayer.
  StreamMixArguments read(Step& step, Tensor streams, Tensor input) const;

  HyperConnectionSettings settings_;
  Norm norm_;  // over all streams, with a scale of ones
  std::unique_ptr<LinearOp> logits_;
  std::unique_ptr<StreamWeightsOp> weights_;
  std::unique_ptr<StreamMixOp> mix_;
};

}  // namespace sapwood
