// What both links and their Comms have in common.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

#include "backend/cuda/links.h"
#include "backend/cuda/sequencer.h"
#include "ops/link.h"

namespace sapwood::cuda {

class CudaLink : public Link {
 public:
  Comm& bind(Backend& backend) final;
  virtual std::unique_ptr<Comm> make_comm(Sequencer& sequencer) = 0;
};

struct Membership {
  static Membership of_replica(Sequencer& sequencer, const LinkEnd& end) {
    return {sequencer, end.host, {.size = end.mesh.replica_ranks()}, end.mesh.replica_rank()};
  }

  Sequencer& sequencer;
  Comm& host;  // of the same team
  Team team;
  int rank = 0;  // in the replica
};

// `Self` is made from a `Shared&` and a Membership.
template <class Self, class Shared>
class TeamComm : public Comm {
 public:
  Comm& among(Team team) final {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(teams_, team, &TeamComm::team_);
    if (known != teams_.end()) {
      return *known;
    }
    const Membership member{sequencer_, host_.among(team), team, team_.rank_at(own_)};
    return teams_.emplace_back(link_, member);
  }

  Comm& on_host() final { return host_; }

 protected:
  Tensor columns_of(int member, Tensor whole, int unit) const {
    const Portion part = Peer{member, team_.size}.portion(whole.columns, unit);
    return whole.column_range(part.first, part.count);
  }

  // The columns that a member sums. They begin at a cache line, and may be none.
  Tensor share_of(int member, Tensor whole) const {
    const int each = round_up(ceil_div(whole.columns, team_.size), kLineFloats);
    const int first = std::min(member * each, whole.columns);
    return whole.column_range(first, std::min(each, whole.columns - first));
  }

  static constexpr int kLineFloats = 32;

  Shared& link_;
  Sequencer& sequencer_;
  Comm& host_;
  const Team team_;
  const int own_;

 private:
  friend Self;

  TeamComm(Shared& link, const Membership& member)
      : link_(link),
        sequencer_(member.sequencer),
        host_(member.host),
        team_(member.team),
        own_(team_.index_of(member.rank)) {}

  std::mutex mutex_;  // of the next
  std::list<Self> teams_;
};

}  // namespace sapwood::cuda
