// Chooses the round that yields the most tokens a second, from the acceptance and the step times
// that it is told of. It has no clock of its own.
//
// It explores by optimism alone. Acceptance fades towards a high prior while none is measured, and
// a round whose time is unknown or old is taken to cost little more than a shallower one.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "ops/speculation/round.h"

namespace sapwood {

class DepthPolicy {
 public:
  // No round verifies more than `most_tokens`. Unless it `adapts`, the policy only obeys that.
  DepthPolicy(const RoundShape& largest, bool adapts, int most_tokens);

  // From the plain step to the largest round.
  const std::vector<RoundShape>& shapes() const { return shapes_; }

  RoundShape choose(int rows) const;

  // `advances` has the tokens that each request gained, and `rows` counts padding too.
  void record(int rows, const RoundShape& shape, std::span<const int> advances, double seconds);

 private:
  struct Level {
    double reached = 0;  // rows whose earlier drafts were accepted; both counts fade
    double accepted = 0;
  };

  // A step can be held up but not hurried, so the least of the last few counts.
  struct Timing {
    std::array<double, 4> seconds{};
    size_t count = 0;
    int64_t latest_step = 0;
  };

  struct Batches {  // of one size
    int64_t steps = 0;
    std::vector<Timing> timings;  // for each shape
  };

  double expected_tokens(int depth) const;
  static double seconds_of(const Batches& batches, size_t shape);  // 0: unknown

  bool adapts_;
  int most_tokens_;
  std::vector<RoundShape> shapes_;
  std::vector<Level> levels_;
  std::map<int, Batches> batches_;  // by rows
};

}  // namespace sapwood
