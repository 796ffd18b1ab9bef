#include "backend/ref/host_copy_queue.h"

#include <cstring>

namespace sapwood::ref {
namespace {

class PassedMark final : public CopyMark {
 public:
  void place() override {}
  void wait() const override {}
  void hold_steps() const override {}
};

class HostCopyQueue final : public CopyQueue {
 public:
  std::shared_ptr<void> pin(std::span<std::byte> /*slab*/) const override { return nullptr; }

  void copy(const PlaneCopy& copy) override {
    for (const auto& [source, target] : copy.pages) {
      for (int layer = copy.first_layer; layer < copy.first_layer + copy.layers; ++layer) {
        std::memcpy(copy.target.at(layer, target), copy.source.at(layer, source),
                    copy.source.page_bytes);
      }
    }
  }

  std::unique_ptr<CopyMark> make_mark() override { return std::make_unique<PassedMark>(); }
  void await(const CopyMark& /*mark*/) override {}
};

}  // namespace

std::unique_ptr<CopyQueue> make_copy_queue() {
  return std::make_unique<HostCopyQueue>();
}

}  // namespace sapwood::ref
