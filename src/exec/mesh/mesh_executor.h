// The ranks of a replica as one executor. Each is an ordinary executor with its part of the model,
// and runs the same plan, so a page id names a page in the pool of every rank. All get the same
// logits and draw the same tokens, which therefore never travel.
#pragma once

#include <functional>
#include <memory>

#include "exec/executor.h"

namespace sapwood {

using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendOptions&)>;

// As Executor::load, which is all that it does for a single rank. Several must be on the host.
std::unique_ptr<Executor> load_ranks(const BackendFactory& make_backend,
                                     const Checkpoint& checkpoint, const ModelFactory& build,
                                     const ExecutorOptions& options);

}  // namespace sapwood
