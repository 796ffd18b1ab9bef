// The link between ranks that share a GPU, on random data, launched and replayed.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "backend/cuda/backend.h"
#include "backend/cuda/links.h"
#include "exec/mesh/thread_comm.h"

namespace sapwood::cuda {
namespace {

using Floats = std::vector<float>;

constexpr int kRows = 5;
constexpr int kGapColumns = 4;  // of a tensor that is not dense

Floats random_floats(int count, int seed) {
  std::mt19937 random(seed);
  Floats values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

class Rank {
 public:
  Rank(int own, Link& link)
      : index(own),
        backend(make_backend({.max_rows = 1, .max_tokens = 1, .context_tokens = 16})),
        comm(link.bind(*backend)) {}

  Tensor put(const Floats& values, int rows) {
    const int64_t bytes = std::ssize(values) * int64_t{sizeof(float)};
    std::byte* staged = buffers_.emplace_back(backend->allocate_staging(bytes)).get();
    std::byte* memory = buffers_.emplace_back(backend->allocate(bytes)).get();
    std::ranges::copy(values, reinterpret_cast<float*>(staged));
    backend->upload(staged, memory, bytes);
    return Tensor::dense(memory, DType::kF32, rows, static_cast<int>(values.size()) / rows);
  }

  Floats get(Tensor dense) const {
    const Buffer staged = backend->allocate_staging(dense.bytes());
    backend->download(dense.data, staged.get(), dense.bytes());
    const std::unique_ptr<Fence> fence = backend->make_fence();
    fence->place();
    fence->wait();
    const auto* values = reinterpret_cast<const float*>(staged.get());
    return {values, values + dense.bytes() / sizeof(float)};
  }

  // Every other rank replays a graph, and the rest launch.
  void run(int times, const std::function<void()>& work) const {
    const std::function<void()> each = index % 2 == 0 ? backend->capture(work) : work;
    for (int time = 0; time < times; ++time) {
      each();
    }
  }

  const int index;
  const std::unique_ptr<Backend> backend;
  Comm& comm;

 private:
  std::vector<Buffer> buffers_;
};

struct Shape {
  int ranks = 0;
  int columns = 0;
};

class PeerLinkTest : public testing::TestWithParam<Shape> {
 protected:
  void SetUp() override {
    if (const Status usable = probe(0); !usable) {
      GTEST_SKIP() << usable.error().message;
    }
  }

  void on_every_rank(const std::function<void(Rank&)>& work) const {
    const std::vector<std::unique_ptr<Comm>> hosts = make_thread_comms(ranks_);
    std::vector<std::unique_ptr<Link>> links(ranks_);
    std::vector<std::jthread> threads(ranks_);
    for (int index = 0; index < ranks_; ++index) {
      links[index] = make_peer_link({Mesh{.tensor_ranks = ranks_}.at(index), 0, *hosts[index]}, {});
      threads[index] = std::jthread([&, index] {
        Rank rank(index, *links[index]);
        work(rank);
      });
    }
  }

  const int ranks_ = GetParam().ranks;
  const int columns_ = GetParam().columns;
  const int values_ = kRows * columns_;
};

TEST_P(PeerLinkTest, SumsInTheOrderOfTheRanks) {
  constexpr int kTimes = 3;
  Floats expected(values_);
  for (int term = 0; term < (1 + kTimes) * ranks_; ++term) {
    const Floats terms = random_floats(values_, term % ranks_);
    std::ranges::transform(expected, terms, expected.begin(), std::plus());
  }
  on_every_rank([&](Rank& rank) {
    const Tensor partial = rank.put(random_floats(values_, rank.index), kRows);
    const Tensor output = rank.put(random_floats(values_, -1), kRows);
    rank.comm.all_reduce(partial, output, /*accumulate=*/false);
    rank.run(kTimes, [&] { rank.comm.all_reduce(partial, output, /*accumulate=*/true); });
    EXPECT_EQ(rank.get(output), expected);
  });
}

TEST_P(PeerLinkTest, GathersUnevenPartsAndLeavesTheGaps) {
  constexpr int kUnit = 8;
  const int stride = columns_ + kGapColumns;
  const Floats whole = random_floats(kRows * stride, 0);
  on_every_rank([&](Rank& rank) {
    const Portion own = Peer{rank.index, ranks_}.portion(columns_, kUnit);
    Floats given = random_floats(kRows * stride, 1 + rank.index);
    Floats expected = given;
    for (int first = 0; first < kRows * stride; first += stride) {
      std::copy_n(&whole[first + own.first], own.count, &given[first + own.first]);
      std::copy_n(&whole[first], columns_, &expected[first]);
    }
    const Tensor tensor = rank.put(given, kRows);
    rank.run(1, [&] { rank.comm.all_gather(tensor.column_range(0, columns_), kUnit); });
    EXPECT_EQ(rank.get(tensor), expected);
  });
}

// Member m of a team gets m filled rows from each, and so the first gets one.
TEST_P(PeerLinkTest, ExchangesFilledRowsWithinTeamsOnTheSecondQueue) {
  on_every_rank([&](Rank& rank) {
    const Team team{rank.index % 2, 2, (ranks_ + 1 - rank.index % 2) / 2};
    const auto message = [&](int from, int to) { return random_floats(values_, 100 * from + to); };
    std::vector<Tensor> sent(team.size);
    std::vector<Tensor> received(team.size);
    Floats counts(team.size);
    for (int member = 0; member < team.size; ++member) {
      sent[member] = rank.put(message(rank.index, team.rank_at(member)), kRows);
      received[member] = rank.put(Floats(values_), kRows);
      counts[member] = std::bit_cast<float>(member);
    }
    const auto* filled = rank.put(counts, 1).row<int32_t>(0);
    rank.run(2, [&] {
      rank.backend->aside([&] { rank.comm.among(team).exchange_filled(sent, received, filled); })();
    });
    for (int member = 0; member < team.size; ++member) {
      Floats expected = message(team.rank_at(member), rank.index);
      const int rows = std::max(team.index_of(rank.index), 1);
      std::fill(expected.begin() + rows * columns_, expected.end(), 0);
      EXPECT_EQ(rank.get(received[member]), expected);
    }
  });
}

// Nine are more than one launch takes, and have fewer units than ranks.
INSTANTIATE_TEST_SUITE_P(Shapes, PeerLinkTest,
                         testing::Values(Shape{2, 140'000}, Shape{3, 385}, Shape{9, 44}));

}  // namespace
}  // namespace sapwood::cuda
