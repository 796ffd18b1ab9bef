#include "backend/ref/host_copy_queue.h"

#include <algorithm>
#include <cstring>

#include "base/runs.h"

namespace sapwood::ref {
namespace {

// Worth waking a thread for, and long enough that two threads seldom wait for the same huge page
// when the target is touched for the first time.
constexpr int64_t kRunBytes = 4 << 20;

class PassedMark final : public CopyMark {
 public:
  void place() override {}
  void wait() const override {}
  void hold_steps() const override {}
};

class HostCopyQueue final : public CopyQueue {
 public:
  explicit HostCopyQueue(int threads) : threads_(threads) {}

  std::shared_ptr<void> pin(std::span<std::byte> /*slab*/) const override { return nullptr; }

  void copy(const PlaneCopy& copy) override {
    const size_t pages = copy.pages.size();
    const size_t run_pieces = std::max<int64_t>(kRunBytes / copy.source.page_bytes, 1);
    for_each_run(pages * copy.layers, run_pieces, threads_, [&](size_t first, size_t count) {
      for (size_t piece = first; piece < first + count; ++piece) {
        const int layer = copy.first_layer + static_cast<int>(piece / pages);
        const auto& [source, target] = copy.pages[piece % pages];
        std::memcpy(copy.target.at(layer, target), copy.source.at(layer, source),
                    copy.source.page_bytes);
      }
    });
  }

  std::unique_ptr<CopyMark> make_mark() override { return std::make_unique<PassedMark>(); }
  void await(const CopyMark& /*mark*/) override {}

 private:
  int threads_;
};

}  // namespace

std::unique_ptr<CopyQueue> make_copy_queue(int threads) {
  return std::make_unique<HostCopyQueue>(threads);
}

}  // namespace sapwood::ref
