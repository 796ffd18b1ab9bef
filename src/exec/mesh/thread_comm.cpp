// In each call the ranks show their tensors, meet, write their own columns of everybody's result,
// and meet again. So each value is computed once, and no two threads write the same one.
#include "exec/mesh/thread_comm.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "exec/mesh/barrier.h"

namespace sapwood {
namespace {

constexpr int kLineFloats = 16;

struct alignas(64) Shown {
  Tensor partial;
  Tensor output;
};

struct Meeting {
  explicit Meeting(int ranks) : barrier(ranks), shown(ranks) {}

  Barrier barrier;
  std::vector<Shown> shown;  // by rank
};

class ThreadComm final : public Comm {
 public:
  ThreadComm(std::shared_ptr<Meeting> meeting, Peer peer)
      : meeting_(std::move(meeting)), peer_(peer) {}

  void all_reduce(Tensor partial, Tensor output, bool accumulate) override {
    show({partial, output});
    const Portion own = columns_to_sum(output.columns);
    for (int row = 0; row < output.rows; ++row) {
      float* sums = output.row<float>(row) + own.first;
      if (!accumulate) {
        std::fill_n(sums, own.count, 0);
      }
      for (const Shown& rank : meeting_->shown) {
        const float* terms = rank.partial.row<float>(row) + own.first;
        std::transform(sums, sums + own.count, terms, sums, std::plus());
      }
      hand_out(output, row, own);
    }
    meeting_->barrier.meet();
  }

  void all_gather(Tensor whole, Portion own) override {
    show({.output = whole});
    for (int row = 0; row < whole.rows; ++row) {
      hand_out(whole, row, own);
    }
    meeting_->barrier.meet();
  }

 private:
  void show(const Shown& own) {
    meeting_->shown[peer_.index] = own;
    meeting_->barrier.meet();
    const Tensor& first = meeting_->shown.front().output;
    SAPWOOD_CHECK(own.output.rows == first.rows && own.output.columns == first.columns);
  }

  Portion columns_to_sum(int columns) const {
    const int each = round_up(ceil_div(columns, peer_.peers), kLineFloats);
    const int first = std::min(peer_.index * each, columns);
    return {first, std::min(each, columns - first)};
  }

  void hand_out(Tensor output, int row, Portion own) const {
    for (const Shown& rank : meeting_->shown) {
      if (rank.output.data != output.data) {
        std::copy_n(output.row<float>(row) + own.first, own.count,
                    rank.output.row<float>(row) + own.first);
      }
    }
  }

  std::shared_ptr<Meeting> meeting_;
  Peer peer_;
};

}  // namespace

std::vector<std::unique_ptr<Comm>> make_thread_comms(int ranks) {
  const auto meeting = std::make_shared<Meeting>(ranks);
  std::vector<std::unique_ptr<Comm>> comms(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    comms[rank] = std::make_unique<ThreadComm>(meeting, Peer{rank, ranks});
  }
  return comms;
}

}  // namespace sapwood
