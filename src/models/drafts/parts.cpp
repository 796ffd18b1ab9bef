#include "models/drafts/parts.h"

#include "base/error.h"

namespace sapwood::drafts {

void require_equal(std::string_view key, int drafts, int targets) {
  if (drafts != targets) {
    throw StartupError("its {} is {}, but the target's is {}", key, drafts, targets);
  }
}

Linear load_projection(const Builder& builder, const std::string& module, int inputs, int outputs) {
  return {builder,
          {.modules = {module},
           .inputs = inputs,
           .outputs = {outputs},
           .bias = builder.at(module).has("bias")}};
}

Inlet::Inlet(const Builder& builder, const NormSettings& settings)
    : norm_(load_norm(builder, settings)), op_(builder.bind_norm(settings.width)) {}

void Inlet::write(Step& step, Tensor rows, Tensor output) const {
  if (op_) {
    step.run(*op_, norm_, rows, output, /*accumulate=*/false);
  } else {
    step.copy(rows, output);
  }
}

Embedding::Embedding(const Builder& builder, const Decoder& target, int width)
    : target_(target), width_(width) {
  constexpr std::string_view kName = "embed_tokens.weight";
  if (builder.has(kName) || width != target.settings().width) {
    const WeightSource table = builder.weight(kName, {target.vocabulary(), width}, {});
    own_ = builder.bind_embedding({builder.load(MatrixSpec{{table}})});
  }
}

Tensor Embedding::operator()(Step& step) const {
  if (!own_) {
    return target_.embed(step);
  }
  const Tensor embedded = step.floats(width_);
  step.run(*own_, step.batch().tokens, embedded);
  return embedded;
}

Tensor Pairing::operator()(Step& step, Tensor embedded, Tensor states) const {
  const Tensor pairs = step.activations(embedded.columns + states.columns);
  of_embedding.write(step, embedded, pairs.column_range(0, embedded.columns));
  of_state.write(step, states, pairs.column_range(embedded.columns, states.columns));
  return pairs;
}

Normed as_input(Step& step, Tensor rows, const Norm& norm) {
  if (norm) {
    return {rows, norm};
  }
  const Tensor narrowed = step.activations(rows.columns);
  step.copy(rows, narrowed);
  return {narrowed};
}

}  // namespace sapwood::drafts
