// One rank's end of the link between the ranks of a replica, or of a team of them. The calls are
// queued like ops, and can be captured. One may hold its thread until the others have made theirs.
// All members sum and gather in the same order, with float32 tensors of one shape.
#pragma once

#include <cstdint>
#include <span>

#include "format/mesh.h"
#include "format/tensor.h"

namespace sapwood {

class Comm {
 public:
  virtual ~Comm() = default;

  // Every rank's `output` becomes the sum of all the partials, plus itself if `accumulate`. All
  // ranks get the same bits, which in deterministic inference do not depend on the other rows.
  // `partial` may be overwritten.
  virtual void all_reduce(Tensor partial, Tensor output, bool accumulate) = 0;

  // Each member has written its `Peer::portion` of the columns of `whole`, in this `unit`, and gets
  // the bits of the others'.
  virtual void all_gather(Tensor whole, int unit) = 0;

  // Sends `sent[m]` to member m and fills `received[m]` from it, all at once. The tensors are
  // dense and of any type, and a message may be shorter than its room; on a GPU it fills the room,
  // and is made of 4-byte words. An empty span or tensor stands for no message, and only members
  // with a message between them wait for each other.
  virtual void exchange(std::span<const Tensor> sent, std::span<const Tensor> received) = 0;
  // The same, but only the first `filled[m]` rows of `sent[m]`, and at least one, need arrive.
  // `filled` lies in the back end's memory.
  virtual void exchange_filled(std::span<const Tensor> sent, std::span<const Tensor> received,
                               const int32_t* /*filled*/) {
    exchange(sent, received);
  }

  // This rank's end of the link within a team that holds it, which lives as long as the replica's.
  // It waits for nobody. Different teams may be used from different threads at once.
  virtual Comm& among(Team team) = 0;

  // The same team's link for host memory, whose calls are done when they return.
  virtual Comm& on_host() { return *this; }
};

}  // namespace sapwood
