// The copy queue of a back end on the host. Like the back end's own, it runs its work at once.
#pragma once

#include <memory>

#include "ops/copy_queue.h"

namespace sapwood::ref {

std::unique_ptr<CopyQueue> make_copy_queue(int threads = 1);

}  // namespace sapwood::ref
