#include "backend/cuda/handles.h"

#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | flags), "creating an event");
  return {event, cudaEventDestroy};
}

Stream make_urgent_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
        "creating a stream");
  return {stream, cudaStreamDestroy};
}

}  // namespace sapwood::cuda
