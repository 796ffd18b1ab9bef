// Keeps the fuzz targets alive in the ordinary build.
#include <gtest/gtest.h>

#include "base/log.h"
#include "fuzz/target.h"

namespace sapwood::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndBearThemCutShort) {
  set_log_level(LogLevel::kError);
  for (const Target* target : all_targets()) {
    const Texts seeds = target->seeds();
    EXPECT_FALSE(seeds.empty()) << target->name;
    for (const std::string& seed : seeds) {
      EXPECT_TRUE(target->run(seed)) << target->name << " refuses " << seed.substr(0, 300);
      for (size_t quarters = 0; quarters < 4; ++quarters) {
        target->run(seed.substr(0, seed.size() * quarters / 4));
      }
    }
  }
}

}  // namespace
}  // namespace sapwood::fuzz
