// In each call the ranks show their tensors, meet, write their own columns of everybody's result,
// and meet again. So each value is computed once, and no two threads write the same one.
#include "exec/mesh/thread_comm.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include "exec/mesh/barrier.h"
#include "exec/mesh/host_comm.h"

namespace sapwood {
namespace {

constexpr int kLineFloats = 16;

struct alignas(64) Shown {
  Tensor partial;
  Tensor output;
};

struct Meeting {
  explicit Meeting(Team members)
      : team(members), barrier(team.size), shown(team.size), offers(team.size * team.size) {}

  std::atomic<const Tensor*>& offer(int from, int to) { return offers[from * team.size + to]; }

  const Team team;
  Barrier barrier;
  std::vector<Shown> shown;                        // by member
  std::vector<std::atomic<const Tensor*>> offers;  // null once taken
};

// Of one replica.
struct Meetings {
  std::mutex mutex;
  std::list<Meeting> all;
};

class ThreadComm final : public HostComm {
 public:
  ThreadComm(std::shared_ptr<Meetings> meetings, Meeting& meeting, int rank)
      : meetings_(std::move(meetings)),
        meeting_(&meeting),
        peer_{meeting.team.index_of(rank), meeting.team.size} {}

  void all_reduce(Tensor partial, Tensor output, bool accumulate) override {
    show({partial, output});
    const Portion own = columns_to_sum(output.columns);
    for (int row = 0; row < output.rows; ++row) {
      int column = own.first;
      for (; column + kLineFloats <= own.end(); column += kLineFloats) {
        sum<kLineFloats>(row, column, accumulate);
      }
      for (; column < own.end(); ++column) {
        sum<1>(row, column, accumulate);
      }
    }
    meeting_->barrier.meet();
  }

  void all_gather(Tensor whole, int unit) override {
    show({.output = whole});
    const Portion own = peer_.portion(whole.columns, unit);
    for (int row = 0; row < whole.rows; ++row) {
      hand_out(whole, row, own);
    }
    meeting_->barrier.meet();
  }

  void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) override {
    for (int to = 0; to < std::ssize(sent); ++to) {
      if (sent[to].bytes() > 0) {
        meeting_->offer(peer_.index, to) = &sent[to];
        meeting_->offer(peer_.index, to).notify_all();
      }
    }
    for (int from = 0; from < std::ssize(received); ++from) {
      if (received[from].bytes() > 0) {
        take(meeting_->offer(from, peer_.index), received[from]);
      }
    }
    for (int to = 0; to < std::ssize(sent); ++to) {
      await_change(meeting_->offer(peer_.index, to), &sent[to]);
    }
  }

  Comm& among(Team team) override {
    const std::lock_guard own_lock(teams_mutex_);
    const auto known =
        std::ranges::find(teams_, team, [](auto& end) { return end.meeting_->team; });
    if (known != teams_.end()) {
      return *known;
    }
    const std::lock_guard shared_lock(meetings_->mutex);
    std::list<Meeting>& all = meetings_->all;
    const auto begun = std::ranges::find(all, team, &Meeting::team);
    return teams_.emplace_back(meetings_, begun != all.end() ? *begun : all.emplace_back(team),
                               meeting_->team.rank_at(peer_.index));
  }

 private:
  static void take(std::atomic<const Tensor*>& offer, const Tensor& into) {
    await_change(offer, nullptr);
    const Tensor& message = *offer;
    SAPWOOD_CHECK(message.bytes() <= into.bytes());
    std::memcpy(into.data, message.data, message.bytes());
    offer = nullptr;
    offer.notify_all();
  }

  // In one pass, so that the reads and writes of other cores' lines are under way together.
  template <int kColumns>
  void sum(int row, int column, bool accumulate) const {
    const auto at = [&](const Tensor& tensor) {
      return static_cast<float*>(tensor.data) + row * tensor.stride + column;
    };
    float sums[kColumns] = {};
    if (accumulate) {
      std::memcpy(sums, at(meeting_->shown[peer_.index].output), sizeof sums);
    }
    for (const Shown& rank : meeting_->shown) {
      const float* terms = at(rank.partial);
      for (int index = 0; index < kColumns; ++index) {
        sums[index] += terms[index];
      }
    }
    for (const Shown& rank : meeting_->shown) {
      std::memcpy(at(rank.output), sums, sizeof sums);
    }
  }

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

  std::shared_ptr<Meetings> meetings_;
  Meeting* meeting_;
  Peer peer_;
  std::mutex teams_mutex_;  // this rank's own, since every collective looks its team up
  std::list<ThreadComm> teams_;
};

}  // namespace

std::vector<std::unique_ptr<Comm>> make_thread_comms(int ranks) {
  const auto meetings = std::make_shared<Meetings>();
  Meeting& meeting = meetings->all.emplace_back(Team{.size = ranks});
  std::vector<std::unique_ptr<Comm>> comms(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    comms[rank] = std::make_unique<ThreadComm>(meetings, meeting, rank);
  }
  return comms;
}

}  // namespace sapwood
