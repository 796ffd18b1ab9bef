// The tasks of images on the host. Next to a tower's products they cost too little for threads.
#include "ops/vision.h"

#include <cmath>

#include "backend/ref/host_backend.h"

namespace sapwood::ref {
namespace {

// Activations are float32 here.
struct Host {
  static float& at(const Tensor& tensor, int row, int column) {
    return static_cast<float*>(tensor.data)[row * tensor.stride + column];
  }
  static float load(const Tensor& tensor, int row, int column) { return at(tensor, row, column); }
  static void store(const Tensor& tensor, int row, int column, float value) {
    at(tensor, row, column) = value;
  }
  static void turn(float angle, float& cosine, float& sine) {
    cosine = std::cos(angle);
    sine = std::sin(angle);
  }
};

class HostVision final : public VisionOp {
 public:
  std::string kernels() const override { return "scalar"; }

  void run(const VisionTask& any) const override {
    std::visit(
        [](const auto& task) {
          for (int row = 0; row < task.rows(); ++row) {
            for (int column = 0; column < task.columns(); ++column) {
              task(Host(), row, column);
            }
          }
        },
        any);
  }
};

}  // namespace

std::unique_ptr<VisionOp> HostBackend::bind_vision() {
  return std::make_unique<HostVision>();
}

}  // namespace sapwood::ref
