// Chooses the round that yields the most tokens a second, from the acceptance and the step times
// that it is told of. It has no clock of its own.
//
// Finding out is paid from a credit of time. Plain steps add a small share of theirs, and rounds
// what they gain or lose against those. While there is credit, it tries the shallowest round even
// if that has been losing, and hopes that one whose time is unknown or old costs little more than a
// shallower one.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <vector>

#include "ops/speculation/round.h"

namespace sapwood {

class DepthPolicy {
 public:
  // Over all rows of a round.
  struct Room {
    int verified_tokens = 0;
    int positions = 0;
  };

  // Unless it `adapts`, the policy only keeps to the room.
  DepthPolicy(const RoundShape& largest, bool adapts, const Room& room);

  // From the plain step to the largest round.
  const std::vector<RoundShape>& shapes() const { return shapes_; }

  // `waking_seconds` would have to be spent before any round. `charge` tells what has been.
  RoundShape choose(int rows, double waking_seconds = 0);
  void charge(double seconds) { credit_seconds_ -= seconds; }

  // `advances` has the tokens that each request gained, and `rows` counts padding too.
  void record(int rows, const RoundShape& shape, std::span<const int> advances, double seconds);

 private:
  struct Level {
    double reached = 0;  // rows whose earlier drafts were accepted; both counts fade
    double accepted = 0;
  };

  // A step can be held up but not hurried, so the least of the last few counts.
  struct Timing {
    double least() const;  // 0: unknown

    std::array<double, 4> seconds{};
    size_t count = 0;
    int64_t latest_step = 0;
  };

  struct Batches {  // of one size
    bool is_old(size_t shape) const;

    int64_t steps = 0;
    std::vector<Timing> timings;  // for each shape
  };

  bool fits(int rows, const RoundShape& shape) const;
  Batches& batches_of(int rows);
  RoundShape fastest(int rows, const Batches& batches, bool has_credit) const;
  double expected_tokens(int depth) const;
  void count_acceptance(const RoundShape& shape, std::span<const int> advances);

  bool adapts_;
  Room room_;
  std::vector<RoundShape> shapes_;
  std::vector<Level> levels_;
  std::map<int, Batches> batches_;  // by rows
  double credit_seconds_ = std::numeric_limits<double>::infinity();
};

}  // namespace sapwood
