// A message between the stages of a pipeline. Each rank talks to those at its place in the others.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/comm.h"

namespace sapwood {

// Stage `from` sends its `message`, which is dense, and the stages `to` fill theirs. Only they
// wait.
inline void relay(Comm& pipeline, Peer stage, int from, Portion to, Tensor message) {
  std::vector<Tensor> sent(stage.peers);
  std::vector<Tensor> received(stage.peers);
  if (stage.index == from) {
    std::fill_n(sent.begin() + to.first, to.count, message);
  } else if (stage.index >= to.first && stage.index < to.end()) {
    received[from] = message;
  }
  pipeline.exchange(sent, received);
}

}  // namespace sapwood
