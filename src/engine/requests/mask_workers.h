// Computes the masks of a step, on several threads, while the device computes its logits.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/thread_pool.h"
#include "grammar/matcher.h"
#include "step/plan.h"

namespace sapwood {

struct MaskedRow {
  RequestId request;
  Matcher* matcher = nullptr;  // null if the request has ended, so that its sample will be dropped
};

class MaskWorkers {
 public:
  // Gives each row an equal share of `masks`, and of `trees` if the step has any. Returns the
  // requests that cannot go on, and logs why.
  std::vector<RequestId> fill(std::span<const MaskedRow> rows, std::span<const DraftedToken> trees,
                              std::span<uint32_t> masks);

 private:
  std::unique_ptr<cpu::ThreadPool> pool_;  // from the first step with masks on
};

}  // namespace sapwood
