#include "engine/mask_workers.h"

#include <algorithm>

#include "backend/ref/host_limits.h"
#include "base/log.h"

namespace sapwood {
namespace {

constexpr int kMaxThreads = 8;

}  // namespace

std::vector<RequestId> MaskWorkers::fill(std::span<const MaskedRow> rows,
                                         std::span<uint32_t> masks) {
  if (!pool_) {
    pool_ = std::make_unique<cpu::ThreadPool>(std::clamp(ref::usable_cores(), 1, kMaxThreads));
  }
  const size_t words = masks.size() / rows.size();
  std::vector<Status> outcomes(rows.size(), Ok{});
  pool_->run(static_cast<int>(rows.size()), [&](int index, int /*thread*/) {
    if (Matcher* matcher = rows[index].matcher) {
      outcomes[index] = matcher->fill_mask(masks.subspan(index * words, words));
    }
  });
  std::vector<RequestId> failed;
  for (size_t index = 0; index < rows.size(); ++index) {
    if (!outcomes[index]) {
      log_warning("a request is aborted: {}", outcomes[index].error().message);
      failed.push_back(rows[index].request);
    }
  }
  return failed;
}

}  // namespace sapwood
