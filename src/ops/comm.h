// One rank's end of the link between the ranks of a replica, or of a team of them. The calls are
// queued like ops. All members sum and gather in the same order, with float32 tensors of one shape.
#pragma once

#include <span>

#include "format/mesh.h"
#include "format/tensor.h"

namespace sapwood {

class Comm {
 public:
  virtual ~Comm() = default;

  // Every rank's `output` becomes the sum of all the partials, plus itself if `accumulate`. All
  // ranks get the same bits, which do not depend on the other rows. `partial` may be overwritten.
  virtual void all_reduce(Tensor partial, Tensor output, bool accumulate) = 0;

  // Each rank has written its `own` columns of `whole`, and gets those of the others.
  virtual void all_gather(Tensor whole, Portion own) = 0;

  // Sends `sent[m]` to member m and fills `received[m]` from it, all at once. The tensors are
  // dense and of any type, and a message may be shorter than its room. An empty span or tensor
  // stands for no message, and only members with a message between them wait for each other.
  virtual void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) = 0;

  // This rank's end of the link within a team that holds it, which lives as long as the replica's.
  // It waits for nobody. Different teams may be used from different threads at once.
  virtual Comm& among(Team team) = 0;
};

}  // namespace sapwood
