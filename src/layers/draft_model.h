// A model that guesses what its target will say. It is either a whole small model, which reads only
// tokens, or a head, which reads each of the target's hidden states with the token that follows it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/id.h"
#include "format/tensor.h"

namespace sapwood {

class Builder;
class Decoder;
class Step;

struct DraftTraits {
  bool is_head() const { return state_width > 0; }

  int state_width = 0;
  int note_width = 0;        // of what `observe` keeps from one of the target's layers to the next
  bool float_notes = false;  // or else of the activation type
  // The target's id for each of the draft's logits. Empty if the draft has them all, in order.
  std::vector<TokenId> tokens{};
  // The layers whose inputs `observe` reads, in order. It always gets the last states.
  std::vector<int> taps{};
};

// The functions follow the rules of a Model's. States are float32 [tokens, state_width].
class DraftModel {
 public:
  virtual ~DraftModel() = default;

  virtual DraftTraits traits() const = 0;

  // A head sees the target's stream as a LayerObserver does, and in the end fills `states`.
  virtual void observe(Step& /*step*/, int /*layer*/, Tensor /*rows*/, Tensor /*notes*/,
                       Tensor /*states*/) const {}

  // Feeds and caches the step's tokens, and may overwrite `states`. What a head returns stands in
  // for the target's states after those tokens.
  virtual Tensor forward(Step& step, Tensor states) const = 0;

  // Does no more of `forward` than the cache needs.
  virtual void cache(Step& step, Tensor states) const { forward(step, states); }

  // Turns what `forward` returned into float32 logits.
  virtual void head(Step& step, Tensor hidden, Tensor logits) const = 0;
};

// Throws a StartupError that says why, if the draft does not fit the target.
using DraftFactory = std::function<std::unique_ptr<DraftModel>(const Builder&, const Decoder&)>;

}  // namespace sapwood
