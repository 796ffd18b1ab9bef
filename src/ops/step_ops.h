// The ops that open and close a step, whatever the model.
#pragma once

#include <cstdint>

#include "format/tensor.h"
#include "ops/batch.h"
#include "ops/op.h"

namespace sapwood {

struct StepOpsSpec {
  int vocabulary = 0;
  int max_logit_rows = 0;
};

class StepOps : public Op {
 public:
  // Applies the page bindings, fills the batch's derived arrays, and stores each slot's new length.
  virtual void begin(const Batch& batch) const = 0;
  // For a batch that has begun, and goes on after the ops of another: restores what `begin` left in
  // the back end's own memory.
  virtual void resume(const Batch& /*batch*/) const {}

  // Row i of `output` becomes row `indices[i]` of `input`, or row i if there are no indices.
  // `input` is float32; `output` is float32 or of the activation type.
  virtual void gather(Tensor input, const int32_t* indices, Tensor output) const = 0;

  // logits = cap * tanh(logits / cap), in float32.
  virtual void soft_cap(Tensor logits, float cap) const = 0;

  // Writes each sampled row's logits to `adjusted`, with its penalties, then its biases, then its
  // mask applied. First adds the last tokens that the rows ask for to their slots' tallies.
  virtual void adjust(const Batch& batch, const Adjustments& adjustments, Tensor logits,
                      Tensor adjusted) const = 0;

  // Draws `tokens[i]` from float32 row i as ops/sampling_noise.h describes, and stores it as its
  // slot's last token. The logits stay as they are. The result is a valid id even if they are NaN.
  virtual void sample(const Batch& batch, Tensor logits, TokenId* tokens) const = 0;

  // Writes `1 + top_count` candidates for each row of logits: `targets[i]`, then the most likely
  // tokens in order, the lower id first among equals. `top_count` is at most the vocabulary.
  virtual void score(Tensor logits, const TokenId* targets, int top_count,
                     Candidate* scores) const = 0;

  // Writes the logprobs of `width` more tokens for each row of logits, given what `score` wrote.
  virtual void score_watched(Tensor logits, const Candidate* scores, int top_count,
                             const TokenId* watched, int width, float* logprobs) const = 0;
};

}  // namespace sapwood
