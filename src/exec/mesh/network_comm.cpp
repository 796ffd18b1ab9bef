// Members send each other their terms, and whoever sums a value does so in the order of the
// members. A small sum takes one hop, since all compute all of it. In a large one each member sums
// some columns and hands them out, which moves the fewest bytes.
#include "exec/mesh/network_comm.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <list>
#include <mutex>

#include "exec/mesh/host_comm.h"

namespace sapwood {
namespace {

// Up to here, the bytes that a member sends in one hop cost less than a second hop.
constexpr int64_t kMaxOneHopBytes = 128 << 10;

std::span<std::byte> row_bytes(const Tensor& tensor, int row) {
  return {tensor.row(row), size_t{1} * tensor.columns * element_bytes(tensor.dtype)};
}

std::span<std::byte> dense_bytes(const Tensor& tensor) {
  return {tensor.row(0), static_cast<size_t>(tensor.bytes())};
}

wire::Writer pack(const Tensor& tensor, Portion columns) {
  wire::Writer message(columns);
  for (int row = 0; row < tensor.rows; ++row) {
    message.append(row_bytes(tensor.column_range(columns.first, columns.count), row));
  }
  return message;
}

class NetworkComm final : public HostComm {
 public:
  NetworkComm(Network& network, ReplicaPlace place, Team team, int rank, Comm& threads)
      : network_(network),
        place_(place),
        team_(team),
        own_(team.index_of(rank)),
        threads_(threads) {}

  void all_reduce(Tensor partial, Tensor output, bool accumulate) override {
    const int64_t sent_bytes = partial.bytes() * (team_.size - 1);
    const bool takes_one_hop = team_.size == 2 || sent_bytes <= kMaxOneHopBytes;
    const auto summed_by = [&](int member) {
      const int first = member * output.columns / team_.size;
      const Portion part{first, (member + 1) * output.columns / team_.size - first};
      return takes_one_hop ? Portion{0, output.columns} : part;
    };
    for_others([&](int member) {
      send(Topic::Kind::kCollective, member, pack(partial, summed_by(member)).bytes());
    });
    const Portion own = summed_by(own_);
    sum(partial.column_range(own.first, own.count), output.column_range(own.first, own.count),
        accumulate);
    if (!takes_one_hop) {
      hand_out(output, own);
    }
  }

  void all_gather(Tensor whole, int unit) override {
    hand_out(whole, Peer{own_, team_.size}.portion(whole.columns, unit));
  }

  void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) override {
    for (int member = 0; member < std::ssize(sent); ++member) {
      if (const std::span message = dense_bytes(sent[member]); !message.empty()) {
        send(Topic::Kind::kExchange, member, message);
      }
    }
    for (int member = 0; member < std::ssize(received); ++member) {
      if (const std::span room = dense_bytes(received[member]); !room.empty()) {
        const Bytes message = receive(Topic::Kind::kExchange, member);
        SAPWOOD_CHECK(message.size() <= room.size());
        std::ranges::copy(message, room.begin());
      }
    }
  }

  Comm& among(Team team) override {
    if (place_.is_on_one_host(team)) {
      return threads_.among(team);
    }
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(teams_, team, &NetworkComm::team_);
    return known != teams_.end()
               ? *known
               : teams_.emplace_back(network_, place_, team, team_.rank_at(own_), threads_);
  }

 private:
  void hand_out(Tensor whole, Portion own) {
    const wire::Writer message = pack(whole, own);
    for_others([&](int member) { send(Topic::Kind::kCollective, member, message.bytes()); });
    for_others([&](int member) {
      wire::Reader theirs(receive(Topic::Kind::kCollective, member));
      const auto columns = theirs.read<Portion>();
      for (int row = 0; row < whole.rows; ++row) {
        theirs.fill(row_bytes(whole.column_range(columns.first, columns.count), row));
      }
    });
  }

  void sum(Tensor own_terms, Tensor sums, bool accumulate) {
    for (int row = 0; row < sums.rows && !accumulate; ++row) {
      std::fill_n(sums.row<float>(row), sums.columns, 0);
    }
    for (int member = 0; member < team_.size; ++member) {
      Bytes message;
      Tensor terms = own_terms;
      if (member != own_) {
        message = receive(Topic::Kind::kCollective, member);
        terms =
            Tensor::dense(message.data() + sizeof(Portion), DType::kF32, sums.rows, sums.columns);
        SAPWOOD_CHECK(message.size() == sizeof(Portion) + terms.bytes());
      }
      for (int row = 0; row < sums.rows; ++row) {
        auto* values = sums.row<float>(row);
        std::transform(values, values + sums.columns, terms.row<float>(row), values, std::plus());
      }
    }
  }

  // Each member begins with its neighbour, so that they do not all turn to the same one.
  void for_others(const auto& visit) const {
    for (int step = 1; step < team_.size; ++step) {
      visit((own_ + step) % team_.size);
    }
  }

  Topic topic(Topic::Kind kind, int from, int to) const {
    return {kind, from, to, team_.stride, team_.size, place_.first_rank + team_.first};
  }

  void send(Topic::Kind kind, int member, std::span<const std::byte> message) {
    network_.send(place_.host_of(team_.rank_at(member)), topic(kind, own_, member), message);
  }

  Bytes receive(Topic::Kind kind, int member) {
    return network_.receive(place_.host_of(team_.rank_at(member)), topic(kind, member, own_));
  }

  Network& network_;
  ReplicaPlace place_;
  Team team_;
  int own_;
  Comm& threads_;
  std::mutex mutex_;  // of the next
  std::list<NetworkComm> teams_;
};

}  // namespace

std::unique_ptr<Comm> make_network_comm(Network& network, ReplicaPlace place, const Mesh& mesh,
                                        Comm& threads) {
  return std::make_unique<NetworkComm>(network, place, Team{.size = mesh.replica_ranks()},
                                       mesh.replica_rank(), threads);
}

}  // namespace sapwood
