#include "backend/cuda/vision.h"

#include "backend/cuda/kernels/vision.h"

namespace sapwood::cuda {
namespace {

class DeviceVision final : public VisionOp {
 public:
  explicit DeviceVision(Context& context) : context_(context) {}

  std::string kernels() const override { return "a block for each row"; }

  void run(const VisionTask& task) const override { run_task(context_.queue(), task); }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<VisionOp> bind_vision(Context& context) {
  return std::make_unique<DeviceVision>(context);
}

}  // namespace sapwood::cuda
