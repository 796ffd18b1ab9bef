// The length of the runs in which a batch of pages is shared among threads.
#pragma once

#include "base/runs.h"
#include "tiers/store/store.h"

namespace sapwood::store {

// How many of these pages come to about `bytes`: from 1 to `most`.
size_t run_length(std::span<const StorePage> pages, int64_t bytes, int64_t most);

}  // namespace sapwood::store
