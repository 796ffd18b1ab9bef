// The products around these ops have already refused the widths that their kernels cannot take.
#include "backend/cuda/single_launch_ops.h"

#include <string>

#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/output_gate.h"
#include "backend/cuda/kernels/speculation.h"
#include "backend/cuda/kernels/streams.h"
#include "backend/cuda/kernels/vision.h"

namespace sapwood::cuda {
namespace {

// Implements `Interface::run(arguments...)` as `launch(queue, arguments...)`.
template <class Interface, class Launch, class Run = decltype(&Interface::run)>
class SingleLaunch;

template <class Interface, class Launch, class... Arguments>
class SingleLaunch<Interface, Launch, void (Interface::*)(Arguments...) const> final
    : public Interface {
 public:
  SingleLaunch(const Context& context, const char* kernel, const Launch& launch)
      : context_(context), kernel_(kernel), launch_(launch) {}

  std::string kernels() const override { return kernel_; }
  void run(Arguments... arguments) const override { launch_(context_.queue(), arguments...); }

 private:
  const Context& context_;
  const char* kernel_;
  Launch launch_;
};

template <class Interface, class Launch>
std::unique_ptr<Interface> make_op(const Context& context, const char* kernel,
                                   const Launch& launch) {
  return std::make_unique<SingleLaunch<Interface, Launch>>(context, kernel, launch);
}

}  // namespace

std::unique_ptr<ActivationOp> bind_activation(Context& context, const Activation& activation) {
  const auto launch = [activation](const Queue& queue, Tensor input, Tensor output) {
    activate(queue, activation, input, output);
  };
  return make_op<ActivationOp>(context, "activate", launch);
}

std::unique_ptr<RouteOp> bind_route(Context& context, const RouteSpec& spec) {
  const auto launch = [spec](const Queue& queue, Tensor logits, Routing routing) {
    route(queue, spec, logits, routing);
  };
  return make_op<RouteOp>(context, "route", launch);
}

std::unique_ptr<OutputGateOp> bind_output_gate(Context& context, const OutputGateSpec& spec) {
  const auto launch = [spec](const Queue& queue, Tensor values, Tensor gates) {
    gate_output(queue, spec, values, gates);
  };
  return make_op<OutputGateOp>(context, "gate", launch);
}

std::unique_ptr<StreamWeightsOp> bind_stream_weights(Context& context,
                                                     const StreamWeightsSpec& spec) {
  const auto launch = [spec](const Queue& queue, Tensor logits, Tensor reading, Tensor writing) {
    weigh_streams(queue, spec, logits, reading, writing);
  };
  return make_op<StreamWeightsOp>(context, "Sinkhorn in a half warp", launch);
}

std::unique_ptr<StreamMixOp> bind_stream_mix(Context& context, int width) {
  const auto launch = [width](const Queue& queue, const StreamMixArguments& arguments) {
    mix_streams(queue, arguments, width);
  };
  return make_op<StreamMixOp>(context, "mix", launch);
}

std::unique_ptr<VisionOp> bind_vision(Context& context) {
  const auto launch = [](const Queue& queue, const VisionTask& task) { run_task(queue, task); };
  return make_op<VisionOp>(context, "a block for each row", launch);
}

std::unique_ptr<SpeculationOp> bind_speculation(Context& context) {
  const auto launch = [](const Queue& queue, const SpeculationTask& task) {
    run_task(queue, task);
  };
  return make_op<SpeculationOp>(context, "a block for each row", launch);
}

}  // namespace sapwood::cuda
