// Hyper-connections: a residual of several streams, which each token mixes with weights of its own.
// All tensors are float32, and hold their streams side by side.
#pragma once

#include "format/tensor.h"
#include "ops/op.h"

namespace sapwood {

// Turns a token's logits into weights. With n streams there are n logits for reading, n for writing
// and n * n for carrying stream i over to stream j. Each becomes x = logit * scale + base, and then
//
//   read = sigmoid(x) + epsilon      write = 2 sigmoid(x)      carry = softmax over j + epsilon
//
// Sinkhorn's iteration brings the sums of `carry` towards 1. It divides by (sum + epsilon) over i,
// and in each later round first over j.
struct StreamWeightsSpec {
  static constexpr int kMaxStreams = 4;

  int streams = 0;
  int rounds = 0;
  float epsilon = 0;
  const float* scales = nullptr;  // [logits] in the back end's memory
  const float* bases = nullptr;   // [logits]

  constexpr int logits() const { return streams * (streams + 2); }
};

class StreamWeightsOp : public Op {
 public:
  // `reading` is [tokens, n]. `writing` is [tokens, n * (n + 1)]: for each stream j, what it takes
  // from every stream i, and then from the sublayer.
  virtual void run(Tensor logits, Tensor reading, Tensor writing) const = 0;
};

struct StreamMixArguments {
  Tensor weights;  // [tokens, outputs * sources]; with a stride of 0, all tokens share one row
  Tensor streams;  // the sources
  Tensor extra;    // one more source, if it has any columns
  Tensor output;   // may be `streams`
};

class StreamMixOp : public Op {
 public:
  // Each stream of the output becomes a weighted sum of the sources.
  virtual void run(const StreamMixArguments& arguments) const = 0;
};

}  // namespace sapwood
