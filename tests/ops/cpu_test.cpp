// What only the CPU back end has or promises: its pool, its limits, and results that do not depend
// on the batch.
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <latch>

#include "backend/cpu/backend.h"
#include "backend/cpu/thread_pool.h"
#include "backend/ref/host_limits.h"
#include "ops/device.h"

namespace sapwood {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceAndNeverTwoUnderOneThreadNumber) {
  for (const int threads : {1, 2, 9}) {
    cpu::ThreadPool pool(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> runs(random_bits(threads, loop) % 40);
      std::vector<std::atomic<int>> inside(threads);
      pool.run(static_cast<int>(runs.size()), [&](int task, int thread) {
        EXPECT_EQ(inside.at(thread)++, 0);
        ++runs.at(task);
        --inside[thread];
      });
      ASSERT_EQ(runs, std::vector(runs.size(), 1));
    }
  }
}

TEST(ThreadPool, WakesHelpersThatHaveGoneToSleep) {
  cpu::ThreadPool pool(4);
  for (int loop = 0; loop < 5; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::latch all_inside(4);
    std::atomic<int> threads_seen = 0;
    pool.run(4, [&](int /*task*/, int thread) {
      all_inside.arrive_and_wait();
      threads_seen |= 1 << thread;
    });
    EXPECT_EQ(threads_seen, 0b1111);
  }
}

TEST(ThreadPool, OthersTakeOverTheTasksOfAStalledThread) {
  cpu::ThreadPool pool(2);
  std::atomic<bool> stalled = false;
  std::latch others_done(9);
  std::vector<int> tasks_run(2);
  pool.run(10, [&](int /*task*/, int thread) {
    ++tasks_run[thread];
    stalled.exchange(true) ? others_done.count_down() : others_done.wait();
  });
  EXPECT_EQ(std::ranges::max(tasks_run), 9);
}

class HostLimits : public testing::Test {
 protected:
  void SetUp() override {
    root_ = testing::TempDir() + "host-limits-XXXXXX";
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    write("/proc/meminfo", "MemTotal: 8000 kB\nMemFree: 10 kB\nMemAvailable: 6000 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text;
  }

  void expect(int64_t total_bytes, int64_t free_bytes, int cores) const {
    cpu_set_t allowed;
    ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    EXPECT_EQ(ref::host_memory(root_).total_bytes, total_bytes);
    EXPECT_EQ(ref::host_memory(root_).free_bytes, free_bytes);
    EXPECT_EQ(ref::usable_cores(root_), std::min(cores, CPU_COUNT(&allowed)));
  }

 private:
  std::string root_;
};

TEST_F(HostLimits, AreTheMachinesWithoutAQuota) {
  expect(8000 << 10, 6000 << 10, CPU_SETSIZE);
  write("/proc/self/cgroup", "0::/\n");
  write("/sys/fs/cgroup/cpu.max", "max 100000\n");
  write("/sys/fs/cgroup/memory.max", "max\n");
  expect(8000 << 10, 6000 << 10, CPU_SETSIZE);
}

TEST_F(HostLimits, AreTheTightestOfNestedGroups) {
  write("/proc/self/cgroup", "0::/pod/server\n");
  write("/sys/fs/cgroup/pod/server/cpu.max", "800000 100000\n");
  write("/sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  write("/sys/fs/cgroup/pod/memory.max", "9000\n");
  write("/sys/fs/cgroup/pod/server/memory.max", "5000\n");
  write("/sys/fs/cgroup/pod/server/memory.stat", "anon 1000\nfile 3500\n");
  expect(5000, 4000, 1);
}

TEST_F(HostLimits, ComeFromAContainerWithOldCgroups) {
  write("/proc/self/cgroup", "5:cpuset:/box\n4:cpu,cpuacct:/box\n3:memory:/box\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("/sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 2000\n");
  expect(5000, 3000, 1);
}

using Cpu = TargetTest;
INSTANTIATE_TEST_SUITE_P(, Cpu, testing::ValuesIn(cpu_targets()), TestName());

TEST_P(Cpu, AProductsRowIsTheSameInAnyBatchOnAnyThreads) {
  constexpr int kInputs = 2100;
  constexpr int kOutputs = 50;
  const Floats values = noise(1, 300 * kInputs);
  const auto last_row = [&](int rows, int threads) {
    Device device(GetParam(), {.threads = threads});
    const auto weight = WeightSource::from_noise("weight", {kOutputs, kInputs}, {2, 0, 0.1F});
    const Norm norm = {device->load_floats(noise(3, kInputs)), 1e-5F};
    const auto op =
        device->bind_linear({device->load_matrix({{weight, weight}, Gate::kSilu}), nullptr, rows});
    device->finish_loading();
    const Tensor output = device.blank_tensor(DType::kF32, rows, kOutputs);
    const auto input = std::span(values).last(int64_t{rows} * kInputs);
    op->run({device.put_tensor(input, DType::kF32, kInputs), norm, output});
    return device.read_tensor(output.row_range(rows - 1, 1));
  };
  const Floats alone = last_row(1, 1);
  for (const int rows : {2, 7, 16, 45, 300}) {
    EXPECT_EQ(last_row(rows, 1 + rows % 4), alone) << rows << " rows";
  }
}

TEST_P(Cpu, AFailedReadEndsLoading) {
  const auto fail = [](int64_t, std::span<std::byte>) { throw StartupError("the disk is gone"); };
  Device device(GetParam(), {});
  device->load_matrix({{{"weight", DType::kBF16, {640, 64}, fail}}});
  EXPECT_THROW(device->finish_loading(), StartupError);
}

TEST_P(Cpu, WeightsThatCannotFitAreRefusedBeforeTheyAreRead) {
  Device device(GetParam(), {});
  device->load_matrix({{{"weight", DType::kBF16, {1 << 24, 1 << 20}, nullptr}}});
  EXPECT_THROW(device->finish_loading(), StartupError);
}

TEST(InstructionSet, IsCappedByTheEnvironment) {
  if (!cpu::supports(cpu::InstructionSet::kAvx2)) {
    GTEST_SKIP() << "this machine has no avx2";
  }
  setenv("SAPWOOD_CPU_ISA", "avx2", 1);
  EXPECT_EQ(cpu::make_backend({.threads = 1})->description(), "CPU, 1 thread, AVX2");
  setenv("SAPWOOD_CPU_ISA", "sse", 1);
  EXPECT_THROW(cpu::best_instruction_set(), StartupError);
  unsetenv("SAPWOOD_CPU_ISA");
}

}  // namespace
}  // namespace sapwood
