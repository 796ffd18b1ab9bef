#include "layers/gathered_inputs.h"

#include <string>
#include <vector>

#include "base/check.h"

namespace sapwood {
namespace {

// Stands in for the product of the rank's own inputs, which is what an adapter sees.
class OwnOutputs final : public LinearOp {
 public:
  OwnOutputs(const LinearOp& op, Tensor all_inputs, Portion outputs)
      : op_(op), all_inputs_(all_inputs), outputs_(outputs) {}

  std::string kernels() const override { return op_.kernels(); }

  void run(const LinearArguments& arguments) const override {
    op_.run({.input = all_inputs_,
             .output = arguments.output.column_range(outputs_.first, outputs_.count),
             .accumulate = arguments.accumulate});
  }

 private:
  const LinearOp& op_;
  Tensor all_inputs_;
  Portion outputs_;
};

// Copies and links move the bits of float32 values, and two bfloat16 values travel as one.
Tensor as_words(Tensor rows, int word_values) {
  rows.dtype = DType::kF32;
  rows.columns /= word_values;
  rows.stride /= word_values;
  return rows;
}

}  // namespace

bool GatheredInputs::are_needed(const WeightSource& whole, int input_unit, Peer peer) {
  return whole.quantized && !whole.quantized->input_order.empty() && input_unit % 2 == 0 &&
         whole.columns() % 2 == 0 && ceil_div(whole.rows(), int64_t{kOutputUnit}) >= peer.peers;
}

GatheredInputs::GatheredInputs(const Builder& builder, int inputs, int input_unit, int outputs)
    : team_(builder.mesh().neighbours(builder.peer().peers)),
      inputs_(inputs),
      input_unit_(input_unit),
      own_inputs_(builder.peer().portion(inputs, input_unit)),
      own_outputs_(builder.peer().portion(outputs, kOutputUnit)),
      zeros_(builder.load(std::vector<float>(outputs))) {}

void GatheredInputs::run(Step& step, const AdaptedProduct& adapted, const LinearOp& op,
                         const LinearArguments& arguments) const {
  SAPWOOD_CHECK(!arguments.norm && arguments.output.dtype == DType::kF32);
  const int64_t kept_bytes = step.arena().used_bytes();
  const Tensor all = step.activations(arguments.input.rows, inputs_);
  const int word_values = element_bytes(DType::kF32) / element_bytes(all.dtype);
  step.copy(as_words(arguments.input, word_values),
            as_words(all.column_range(own_inputs_.first, own_inputs_.count), word_values));
  step.all_gather(team_, as_words(all, word_values), input_unit_ / word_values);
  if (!arguments.accumulate) {
    Tensor zeros = arguments.output;
    zeros.data = const_cast<float*>(zeros_);
    zeros.stride = 0;
    step.copy(zeros, arguments.output);
  }
  adapted.run(step, OwnOutputs(op, all, own_outputs_), arguments);
  step.arena().rewind(kept_bytes);
}

}  // namespace sapwood
