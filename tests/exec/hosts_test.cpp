// Messages and sums between hosts, over a transport that stays within the process.
#include <gtest/gtest.h>
#include <sched.h>

#include <filesystem>
#include <fstream>
#include <latch>
#include <random>

#include "base/error.h"
#include "exec/mesh/network_comm.h"
#include "exec/mesh/numa.h"
#include "exec/mesh/thread_comm.h"

namespace sapwood {
namespace {

constexpr int kRanks = 6;

struct Switchboard {
  explicit Switchboard(int hosts) : listeners(hosts), listening(hosts) {}

  std::vector<Transport::Listener> listeners;
  std::latch listening;
};

class DirectTransport final : public Transport {
 public:
  DirectTransport(Switchboard& board, int index) : board_(board), index_(index) {}

  int hosts() const override { return static_cast<int>(board_.listeners.size()); }
  int index() const override { return index_; }

  void listen(Listener listener) override {
    board_.listeners[index_] = std::move(listener);
    board_.listening.arrive_and_wait();
  }

  void send(int host, std::span<const std::byte> frame) override {
    EXPECT_LE(frame.size(), kMaxFrameBytes);
    board_.listeners[host].on_frame(index_, {frame.begin(), frame.end()});
  }

 private:
  Switchboard& board_;
  int index_;
};

void in_parallel(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) {
    threads[index] = std::jthread(work, index);
  }
}

void on_every_rank(int hosts, const std::function<void(int rank, Comm&)>& work) {
  Switchboard board(hosts);
  std::vector<std::unique_ptr<Network>> networks(hosts);
  const ReplicaPlace place{.host_ranks = kRanks / hosts};
  in_parallel(hosts, [&](int host) {
    networks[host] = std::make_unique<Network>(std::make_unique<DirectTransport>(board, host),
                                               std::chrono::hours(1), nullptr);
    const auto threads = make_thread_comms(kRanks);
    in_parallel(place.host_ranks, [&](int own) {
      const int rank = host * place.host_ranks + own;
      const Mesh mesh{.tensor_ranks = kRanks, .rank = rank};
      const auto comm = make_network_comm(*networks[host], place, mesh, *threads[rank]);
      work(rank, comm->among({.size = kRanks}));
    });
  });
  in_parallel(hosts, [&](int host) { networks[host].reset(); });
}

std::vector<float> noise(int count, int seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

// One hop; two; and two with fewer columns than ranks.
TEST(Hosts, SumsHaveTheBitsOfThreads) {
  for (const auto& size : {std::pair(2, 37), std::pair(90, 101), std::pair(2000, 4)}) {
    const int rows = size.first;
    const int columns = size.second;
    const auto sums_on = [&](int hosts) {
      std::vector<std::vector<float>> sums(kRanks, noise(rows * (columns + 3), -1));
      on_every_rank(hosts, [&](int rank, Comm& comm) {
        std::vector<float> terms = noise(rows * columns, rank);
        const Tensor partial = Tensor::dense(terms.data(), DType::kF32, rows, columns);
        const Tensor output{sums[rank].data(), DType::kF32, rows, columns, columns + 3};
        comm.all_reduce(partial, output, /*accumulate=*/true);
        comm.among({rank % 2, 2, kRanks / 2}).all_reduce(partial, output, /*accumulate=*/true);
      });
      return sums;
    };
    const auto of_threads = sums_on(1);
    EXPECT_NE(of_threads[0], of_threads[1]);
    EXPECT_EQ(sums_on(2), of_threads);
    EXPECT_EQ(sums_on(kRanks), of_threads);
  }
}

TEST(Hosts, AMessageMayTakeManyFramesAndBeShorterThanItsRoom) {
  static constexpr int kValues = Transport::kMaxFrameBytes / 2;
  on_every_rank(3, [](int rank, Comm& comm) {
    std::vector<float> message(kValues, static_cast<float>(rank));
    std::vector<float> room(kValues + 1, -1);
    std::vector<Tensor> sent(kRanks);
    std::vector<Tensor> received(kRanks);
    const int source = (rank + kRanks - 1) % kRanks;
    sent[(rank + 1) % kRanks] = Tensor::dense(message.data(), DType::kF32, 1, kValues);
    received[source] = Tensor::dense(room.data(), DType::kF32, 1, kValues + 1);
    comm.exchange(sent, received);
    EXPECT_EQ(std::ranges::count(room, source), kValues);
    EXPECT_EQ(room.back(), -1);
  });
}

TEST(Numa, ANodeHasThoseOfItsCoresThatTheProcessMayUse) {
  const std::string root = format("{}/sapwood-numa-{}", testing::TempDir(), getpid());
  const auto describe = [&](int node, const std::string& cores) {
    const std::string folder = format("{}/sys/devices/system/node/node{}", root, node);
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/cpulist") << cores << "\n";
  };
  const int core = sched_getcpu();
  describe(0, format("8000-8003,{0}-{0},8100", core));
  describe(1, "8000-8003");
  const NumaNode node(0, root);
  EXPECT_EQ(node.cores(), std::vector{core});
  EXPECT_THROW(NumaNode(1, root), StartupError);
  std::jthread([&] {
    node.enter();
    std::jthread([&] {
      cpu_set_t allowed;
      sched_getaffinity(0, sizeof allowed, &allowed);
      EXPECT_EQ(CPU_COUNT(&allowed), 1);
      EXPECT_EQ(sched_getcpu(), core);
    }).join();
  }).join();
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace sapwood
