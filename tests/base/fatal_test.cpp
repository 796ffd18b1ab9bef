#include "base/fatal.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/error.h"

namespace sapwood {
namespace {

// As the engine's thread would, with the main one waiting for it.
template <class Failure>
void throw_on_a_thread(const Failure& failure) {
  explain_fatal_failures();
  std::thread([&failure] { throw failure; }).join();
}

TEST(FatalDeathTest, AnExceptionThatNoThreadCatchesIsExplained) {
  EXPECT_EXIT(throw_on_a_thread(StartupError("the device is lost")), testing::ExitedWithCode(1),
              "error: the device is lost; exiting");
  EXPECT_EXIT(throw_on_a_thread(std::bad_alloc()), testing::ExitedWithCode(1),
              "out of host memory");
}

}  // namespace
}  // namespace sapwood
