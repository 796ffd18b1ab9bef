// Events and streams of the selected GPU, which end with their last owner.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace sapwood::cuda {

using Event = std::shared_ptr<CUevent_st>;
using Stream = std::shared_ptr<CUstream_st>;

// It keeps no time.
Event make_event(unsigned flags = cudaEventDefault);

// For small kernels, which must not queue behind every block of a large product.
Stream make_urgent_stream();

}  // namespace sapwood::cuda
