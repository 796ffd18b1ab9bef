// Binds the tasks of speculation to their kernel.
#include "backend/cuda/kernels/speculation.h"

#include "backend/cuda/context.h"

namespace sapwood::cuda {
namespace {

class DeviceSpeculation : public SpeculationOp {
 public:
  explicit DeviceSpeculation(Context& context) : context_(context) {}

  std::string kernels() const override { return "a block for each row"; }

  void run(const SpeculationTask& task) const override { run_task(context_.queue(), task); }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<SpeculationOp> bind_speculation(Context& context) {
  return std::make_unique<DeviceSpeculation>(context);
}

}  // namespace sapwood::cuda
