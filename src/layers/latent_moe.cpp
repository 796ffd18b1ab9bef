#include "layers/latent_moe.h"

#include <vector>

namespace sapwood {
namespace {

// Experts give float32, which a product takes only through a norm. This one changes nothing: its
// epsilon swamps any mean square, and its scale undoes that exactly.
Norm load_identity_norm(const Builder& builder, int width) {
  return {builder.load(std::vector(width, 0x1p32F)), 0x1p64F};
}

MoeSettings routed_settings(const LatentMoeSettings& settings) {
  MoeSettings routed = settings.routed;
  if (settings.latent_width > 0) {
    routed.router_width = routed.width;
    routed.width = settings.latent_width;
  }
  return routed;
}

}  // namespace

void PendingSum::finish(Step& step, Tensor output, bool accumulate) const {
  std::visit([&](const Pending& first) { first.finish(step, output, accumulate); }, first_);
  second_.finish(step, output, /*accumulate=*/true);
}

LatentMoe::LatentMoe(const Builder& builder, const LatentMoeSettings& settings)
    : routed_(builder, routed_settings(settings)),
      shared_(builder.at(settings.routed.names.shared), settings.shared) {
  if (settings.latent_width > 0) {
    const auto projection = [&](const char* module, int inputs, int outputs,
                                Sharding sharding = {}) {
      return LinearSettings{.modules = {module},
                            .inputs = inputs,
                            .outputs = {outputs},
                            .sharding = sharding,
                            .bias = settings.shared.bias};
    };
    const int width = settings.routed.width;
    fc1_latent_proj_.emplace(builder, projection("fc1_latent_proj", width, settings.latent_width));
    fc2_latent_proj_.emplace(
        builder, projection("fc2_latent_proj", settings.latent_width, width, Sharding::by_terms()));
    identity_ = load_identity_norm(builder, settings.latent_width);
  }
}

PendingSum LatentMoe::operator()(Step& step, const Normed& input) const {
  const PendingMlp shared = shared_(step, input);
  if (!fc1_latent_proj_ || !fc2_latent_proj_) {
    return {routed_(step, input), shared};
  }
  const Tensor latents = (*fc1_latent_proj_)(step, input);
  const Tensor mixed = step.floats(latents.columns);
  routed_(step, input, {latents}).finish(step, mixed, /*accumulate=*/false);
  return {fc2_latent_proj_->deferred(mixed, identity_), shared};
}

}  // namespace sapwood
