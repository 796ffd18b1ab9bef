#include "layers/encoder.h"

#include <numeric>
#include <utility>

namespace sapwood {
namespace {

class CausalEncoder final : public Encoder {
 public:
  explicit CausalEncoder(std::unique_ptr<Model> model) : model_(std::move(model)) {}

  Tensor forward(Step& step, const EncoderInput& /*input*/) const override {
    const Tensor hidden = model_->forward(step);
    model_->last_states(step, hidden, hidden);
    return hidden;
  }

 private:
  std::unique_ptr<Model> model_;
};

}  // namespace

void Encoder::number(std::span<const TokenId> /*tokens*/, std::span<int32_t> positions) const {
  std::iota(positions.begin(), positions.end(), 0);
}

EncoderFactory as_encoder(ModelFactory build) {
  return [build = std::move(build)](const Builder& builder) {
    return std::make_unique<CausalEncoder>(build(builder));
  };
}

}  // namespace sapwood
