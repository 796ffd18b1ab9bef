// A model that reads whole texts, and gives a hidden state for every token.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "layers/builder.h"
#include "layers/model.h"
#include "layers/step.h"

namespace sapwood {

// What a step's batch leaves unsaid. Its rows are the segments. All is in the back end's memory.
struct EncoderInput {
  Segments segments;
  const int32_t* positions = nullptr;  // [tokens] as `Encoder::number` gave them
  const int32_t* types = nullptr;      // [tokens] 0 or 1: which text of a pair
};

class Encoder {
 public:
  virtual ~Encoder() = default;

  // Writes the position of each token of one text. Runs on the host.
  virtual void number(std::span<const TokenId> tokens, std::span<int32_t> positions) const;

  // Only enqueues ops, as a Model does. Returns float32 [tokens, width].
  virtual Tensor forward(Step& step, const EncoderInput& input) const = 0;
};

using EncoderFactory = std::function<std::unique_ptr<Encoder>(const Builder&)>;

// A language model's last hidden states, each of which has seen only the tokens before it.
EncoderFactory as_encoder(ModelFactory build);

}  // namespace sapwood
