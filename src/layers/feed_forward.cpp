#include "layers/feed_forward.h"

namespace sapwood {
namespace {

std::variant<Mlp, Moe> make_sublayer(const Builder& builder, const FeedForwardSettings& settings) {
  if (const auto* dense = std::get_if<MlpSettings>(&settings)) {
    return Mlp(builder, *dense);
  }
  return Moe(builder, std::get<MoeSettings>(settings));
}

}  // namespace

void PendingFeedForward::finish(Step& step, Tensor output, bool accumulate) const {
  std::visit([&](const Pending& pending) { pending.finish(step, output, accumulate); }, pending_);
}

FeedForward::FeedForward(const Builder& builder, const FeedForwardSettings& settings)
    : sublayer_(make_sublayer(builder, settings)) {}

PendingFeedForward FeedForward::operator()(Step& step, const Normed& input) const {
  return std::visit([&](const auto& sublayer) { return PendingFeedForward(sublayer(step, input)); },
                    sublayer_);
}

}  // namespace sapwood
