// Cuts a batch into runs, and shares them among threads.
#pragma once

#include <functional>

#include "tiers/store/store.h"

namespace sapwood::store {

using RunWork = std::function<void(size_t first, size_t count)>;

// Calls `work` for runs of at most `run_length` that cover [0, total), on at most
// `threads` threads, of which the caller's is one.
void for_each_run(size_t total, size_t run_length, int threads, const RunWork& work);

// How many of these pages come to about `bytes`: from 1 to `most`.
size_t run_length(std::span<const StorePage> pages, int64_t bytes, int64_t most);

}  // namespace sapwood::store
