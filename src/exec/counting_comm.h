// A Comm that moves nothing, and counts what one rank would send to others.
#pragma once

#include <cstdint>
#include <list>

#include "ops/comm.h"

namespace sapwood {

// Sums and gathers count as they would around a ring.
class CountingComm final : public Comm {
 public:
  struct Count {
    int64_t sent_bytes = 0;
    int meetings = 0;  // calls that involve another rank
  };

  // The team holds `rank`. All teams of this one add to the same count.
  CountingComm(Team team, int rank, Count& count) : team_(team), rank_(rank), count_(count) {}

  void all_reduce(Tensor partial, Tensor output, bool accumulate) override;
  void all_gather(Tensor whole, int unit) override;
  void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) override;
  Comm& among(Team team) override;

 private:
  void add(int64_t sent_bytes);

  Team team_;
  int rank_;
  Count& count_;
  std::list<CountingComm> teams_;
};

}  // namespace sapwood
