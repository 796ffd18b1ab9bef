#include "engine/tiers/model_identity.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/ref/host_limits.h"
#include "engine/setup/backends.h"
#include "engine/tiers/tier_commons.h"

namespace sapwood {
namespace {

constexpr int kMostHashingThreads = 8;

// This text is part of the stored format. A setting is left out while it has its usual value, so
// that adding one does not orphan the pages that are stored already.
std::string describe_settings(const EngineOptions& options, const ModelFiles& files,
                              const Setup& setup) {
  const BackendOptions& backend = setup.executor.backend;
  Json settings = Json::object({{"config", files.config},
                                {"device", backend_for(setup.device).name},
                                {"dtype", dtype_name(backend.dtype)}});
  if (options.load_format == LoadFormat::kDummy) {
    settings.set("dummy seed", options.seed.value_or(0));
  }
  if (!options.quantization.empty()) {
    settings.set("quantization", options.quantization);
  }
  if (backend.cache_code != CacheCode::kNone) {
    settings.set("cache code", static_cast<int>(backend.cache_code));
  }
  if (backend.context_tokens > files.description.context_tokens) {
    settings.set("long rotation", true);  // LongRoPE then caches keys at other frequencies
  }
  if (backend.deterministic) {
    settings.set("deterministic", true);
    if (const Mesh& mesh = setup.executor.mesh; mesh.is_divided()) {  // it orders the sums
      settings.set("ranks", Json::array_of(std::vector{mesh.tensor_ranks, mesh.attention_groups,
                                                       mesh.context_ranks, mesh.expert_groups}));
    }
  }
  if (const std::optional<SpeculationOptions>& draft = setup.executor.speculation) {
    settings.set("draft config", draft->config);
    settings.set("draft cache code",
                 static_cast<int>(draft->cache_code.value_or(backend.cache_code)));
  }
  return settings.dump();
}

}  // namespace

Fingerprint identify_model(const EngineOptions& options, const ModelFiles& files,
                           const Setup& setup, const std::vector<const Checkpoint*>& checkpoints) {
  if (!options.tiers.enabled && options.mesh.hosts.hosts == 1) {
    return {};
  }
  std::vector<std::shared_ptr<const File>> weight_files;
  for (const Checkpoint* checkpoint : checkpoints) {
    if (checkpoint != nullptr) {
      std::ranges::copy(checkpoint->files(), std::back_inserter(weight_files));
    }
  }
  const int threads = std::clamp(ref::usable_cores() / 2, 1, kMostHashingThreads);
  std::shared_ptr<WeightsDigest> weights = options.tiers.commons->weights.share(
      [&] { return std::make_shared<WeightsDigest>(weight_files, threads); });
  if (!options.tiers.storage.backend.empty() || options.tiers.peer.role != Handoff::kNone) {
    weights->start();
  }
  return {.weights = std::move(weights), .settings = describe_settings(options, files, setup)};
}

}  // namespace sapwood
