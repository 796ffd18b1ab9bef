// The CPU back end: packed weights and vector kernels on a pool of threads.
#pragma once

#include <memory>

#include "backend/cpu/instruction_set.h"
#include "ops/backend.h"

namespace sapwood::cpu {

// Uses the best instruction set that the processor has.
std::unique_ptr<Backend> make_backend(const BackendOptions& options);

// The processor must support `set`.
std::unique_ptr<Backend> make_backend_for(InstructionSet set, const BackendOptions& options);

}  // namespace sapwood::cpu
