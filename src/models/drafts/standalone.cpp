// A whole model as a draft.
#include "models/drafts/drafts.h"
#include "models/drafts/parts.h"

namespace sapwood::drafts {
namespace {

class Standalone final : public DraftModel {
 public:
  explicit Standalone(std::unique_ptr<Model> model) : model_(std::move(model)) {}

  DraftTraits traits() const override { return {}; }
  Tensor forward(Step& step, Tensor /*states*/) const override { return model_->forward(step); }
  void head(Step& step, Tensor hidden, Tensor logits) const override {
    model_->head(step, hidden, logits);
  }

 private:
  std::unique_ptr<Model> model_;
};

}  // namespace

DraftFactory standalone(int vocabulary, const ModelFactory& build) {
  return [vocabulary, build](const Builder& builder, const Decoder& target) {
    require_equal("vocab_size", vocabulary, target.vocabulary());
    return std::make_unique<Standalone>(build(builder));
  };
}

}  // namespace sapwood::drafts
