#include "engine/setup/tuning.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "base/error.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

const Tuning kTuning{"A GPU/80GB",
                     "bfloat16-2of8",
                     {{1, {{"gemv", 10}, {"small", 30}}},
                      {2, {{"gemv", 30.1}, {"small", 30}}},
                      {8, {{"gemv", 80}, {"small", 40}}},
                      {32, {{"large", 50}, {"small", 60}}}}};

TEST(Tuning, OverrulesTheCostModelOnlyBeyondNoiseAndSwitchesBetweenBatches) {
  const KernelTable table = kTuning.table();
  EXPECT_EQ(table.rows, (std::vector<KernelTable::Row>{{1, "gemv"}, {5, "small"}, {17, "large"}}));
  EXPECT_EQ(table.kernel_for(4), "gemv");
  EXPECT_EQ(table.kernel_for(5), "small");
  EXPECT_EQ(table.kernel_for(100000), "large");
}

class StoredTable : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  std::optional<KernelTable> find() const {
    return KernelTable::find(folder_, kTuning.device, kTuning.key);
  }

  fs::path folder_ = fs::temp_directory_path() / ("sapwood-tuning-" + std::to_string(getpid()));
  fs::path path_ = kTuning.table().save(folder_);
};

TEST_F(StoredTable, ServesOnlyItsOwnDeviceAndKey) {
  EXPECT_EQ(find().value_or(KernelTable{}).rows, kTuning.table().rows);
  EXPECT_FALSE(KernelTable::find(folder_, "Another GPU", kTuning.key));
  EXPECT_FALSE(KernelTable::find(folder_, kTuning.device, "fp8-2of8"));
}

TEST_F(StoredTable, OfVersionOneStaysReadable) {
  std::ofstream(path_) << R"({"version": 1, "kernels": [{"from_tokens": 1, "kernel": "gemv"}]})";
  EXPECT_EQ(find().value_or(KernelTable{}).rows, (std::vector<KernelTable::Row>{{1, "gemv"}}));
}

TEST_F(StoredTable, IsPassedOverIfDamagedOrNewer) {
  for (const char* text :
       {"", "[]", R"({"version": 2, "kernels": [{"from_tokens": 1, "kernel": "a"}]})",
        R"({"version": 1, "kernels": []})", R"({"version": 1, "kernels": [{"from_tokens": 1}]})",
        R"({"version": 1, "kernels": [{"from_tokens": 2, "kernel": "a"}]})"}) {
    std::ofstream(path_) << text;
    EXPECT_FALSE(find()) << text;
  }
}

TEST_F(StoredTable, ThatCannotBeWrittenIsAnError) {
  EXPECT_THROW(kTuning.table().save(path_), StartupError);
}

}  // namespace
}  // namespace sapwood
