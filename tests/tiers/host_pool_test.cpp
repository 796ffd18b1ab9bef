// How a budget becomes host pages, and how these come into use.
#include "tiers/host_pool.h"

#include <gtest/gtest.h>

#include "backend/ref/host_copy_queue.h"

namespace sapwood {
namespace {

// Sparse attention with a wider draft plane, beside recurrent states.
const CacheLayout kLayout{
    64,
    {{{}, {{"", "", int64_t{64} * 656, 11}, {"", "", int64_t{64} * 132, 11}, {"", "", 73728, 1}}},
     {{Retention::Kind::kSnapshot, 256}, {{"", "", 3084, 34}, {"", "", 4 << 20, 34}}}}};
const std::vector<int> kDevicePages = {9000, 40};

TEST(HostPool, ABudgetCoversEveryPlaneAndIsNearlyUsedUp) {
  for (const PageOrder order : {PageOrder::kPageFirst, PageOrder::kLayerFirst}) {
    for (const int64_t budget : {5'000'000'000, 123'456'789'012}) {
      const std::vector<PoolShape> shapes = shape_host_pool(kLayout, kDevicePages, budget, order);
      const int64_t bytes = shapes[0].bytes() + shapes[1].bytes();
      EXPECT_LE(bytes, budget);
      EXPECT_GT(bytes, 0.95 * budget);
      EXPECT_GE(shapes[0].bytes(), int64_t{shapes[0].pages()} * (11 * 64 * 788 + 73728));
    }
  }
}

TEST(HostPool, ABudgetThatLeavesAGroupNoPageGivesNothing) {
  EXPECT_TRUE(shape_host_pool(kLayout, kDevicePages, 200 << 20, PageOrder::kPageFirst).empty());
}

TEST(HostPool, AllGroupsComeIntoUseAtTheSamePace) {
  const int64_t budget = host_bytes_for_ratio(kLayout, kDevicePages, 2);
  HostPool pool(shape_host_pool(kLayout, kDevicePages, budget, PageOrder::kPageFirst), false);
  const std::vector<int> pages = pool.pages();
  std::vector<int> last;
  pool.pin(*ref::make_copy_queue(), {}, [&](const std::vector<int>& usable) {
    EXPECT_NEAR(1.0 * usable[0] / pages[0], 1.0 * usable[1] / pages[1], 0.05);
    last = usable;
  });
  EXPECT_EQ(last, pages);
  EXPECT_NEAR(pages[0], 18000, 100);
  EXPECT_NEAR(pages[1], 80, 2);
}

}  // namespace
}  // namespace sapwood
