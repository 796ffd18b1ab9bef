// The tasks of speculation on a host. They are small beside a model's pass, so one thread does all.
#include "backend/ref/host_backend.h"
#include "ops/speculation/tasks.h"

namespace sapwood::ref {
namespace {

struct LoneThread {
  void each(int count, const auto& body) const {
    for (int index = 0; index < count; ++index) {
      body(index);
    }
  }

  uint64_t largest(int count, const auto& rank) const {
    uint64_t best = 0;
    each(count, [&](int index) { best = std::max(best, rank(index)); });
    return best;
  }
};

class HostSpeculation final : public SpeculationOp {
 public:
  std::string kernels() const override { return "scalar"; }

  void run(const SpeculationTask& any) const override {
    const auto run_blocks = [](const auto& task) {
      for (int block = 0; block < task.blocks(); ++block) {
        task(LoneThread(), block);
      }
    };
    std::visit(run_blocks, any);
  }
};

}  // namespace

std::unique_ptr<SpeculationOp> HostBackend::bind_speculation() {
  return std::make_unique<HostSpeculation>();
}

}  // namespace sapwood::ref
