// One rank's end of the link between the ranks of a replica. All of them make the same calls in the
// same order, with float32 tensors of the same shape. The calls are queued like ops.
#pragma once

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
};

}  // namespace sapwood
