// Every call of the CUDA runtime that can fail a step hands its status to `check`. This hands it
// the statuses of a broken device, and so needs no GPU.
#include <gtest/gtest.h>

#include <thread>

#include "backend/cuda/kernels/queue.h"

namespace sapwood::cuda {
namespace {

void fail_on_a_thread(cudaError_t status) {
  std::thread([status] { check(status, "running a step"); }).join();
}

TEST(CudaDeathTest, AnErrorEndsTheProcessAndIsNamed) {
  const testing::ExitedWithCode fails(1);
  EXPECT_EXIT(fail_on_a_thread(cudaErrorIllegalAddress), fails,
              "CUDA failed while running a step: an illegal memory access");
  EXPECT_EXIT(fail_on_a_thread(cudaErrorECCUncorrectable), fails, "uncorrectable ECC error");
}

}  // namespace
}  // namespace sapwood::cuda
