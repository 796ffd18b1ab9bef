// The CPU's ops. Each cuts its work into tasks for the pool, and leaves the arithmetic to kernels.
#pragma once

#include <algorithm>
#include <memory>

#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "ops/backend.h"

namespace sapwood::cpu {

// Ops run one at a time, so they all use the same scratch memory. Each asks for its share when it
// is bound.
struct Scratch {
  void reserve(int64_t wanted_bytes) {
    bytes = std::max(bytes, round_up(wanted_bytes, kLineBytes));
  }

  int64_t bytes = 0;
  Buffer memory;
};

struct Workers {
  std::byte* scratch_of(int thread) const { return own.memory.get() + thread * own.bytes; }

  // Calls `body(row)` for each row, in tasks that are large enough to be worth handing over.
  template <class Body>
  void for_each_row(int rows, int64_t columns, const Body& body) {
    constexpr int64_t kTaskValues = 16384;
    const int task_rows = static_cast<int>(ceil_div(kTaskValues, columns));
    pool.run(ceil_div(rows, task_rows), [&](int task, int /*thread*/) {
      for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
        body(row);
      }
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Scratch shared;
  Scratch own;  // for each thread
};

std::unique_ptr<EmbeddingOp> make_embedding(Workers& workers, const EmbeddingSpec& spec);
std::unique_ptr<NormOp> make_norm(Workers& workers);
std::unique_ptr<LinearOp> make_linear(Workers& workers, const LinearSpec& spec);
std::unique_ptr<AttentionOp> make_attention(Workers& workers, const AttentionSpec& spec,
                                            const BackendOptions& options);
std::unique_ptr<StepOps> make_step_ops(Workers& workers, const StepOpsSpec& spec);

}  // namespace sapwood::cpu
