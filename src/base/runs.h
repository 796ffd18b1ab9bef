// Cuts a batch into runs, and shares them among threads.
#pragma once

#include <cstddef>
#include <functional>

namespace sapwood {

using RunWork = std::function<void(size_t first, size_t count)>;

// Calls `work` for runs of at most `run_length` that cover [0, total), on at most
// `threads` threads, of which the caller's is one.
void for_each_run(size_t total, size_t run_length, int threads, const RunWork& work);

}  // namespace sapwood
