#include "engine/setup/crews.h"

#include "engine/setup/backends.h"
#include "engine/setup/gpu_ranks.h"
#include "engine/setup/mesh_setup.h"
#include "engine/setup/speculation.h"
#include "engine/tiers/model_identity.h"
#include "engine/tiers/tier_commons.h"
#include "exec/mesh/follower.h"
#include "exec/mesh/leader.h"

namespace sapwood {
namespace {

RankRecipe recipe_of(const ModelSupply& model, bool with_cache) {
  return {backend_for(model.setup.device).make, model.weights, model.files.description.build,
          model.setup.executor, with_cache};
}

std::string identify(const ModelSupply& model) {
  const std::optional<SpeculationOptions>& draft = model.setup.executor.speculation;
  const std::optional<Digest> digest =
      identify_model(model.options, model.files, model.setup,
                     {&model.weights, draft ? draft->weights.get() : nullptr})
          .wait();
  if (!digest) {
    throw StartupError("the weights in {} cannot be read", model.files.folder.string());
  }
  return {digest->begin(), digest->end()};
}

}  // namespace

Crews::Crews(const EngineOptions& options, const ModelFiles& files)
    : Crews(options, files, nullptr, nullptr) {}

Crews::Crews(const EngineOptions& options, const ModelFiles& files, Network* network,
             OpenRequests* open)
    : options_(options),
      network_(network),
      open_(open),
      ranks_(mesh_of(options.mesh), choose_numa_nodes(options.mesh), network) {
  if (files.setup && files.setup->device == Device::kCuda) {
    link_gpus(options, *files.setup, network, ranks_);
  }
}

std::unique_ptr<Executor> Crews::load(int crew, const ModelSupply& model, bool with_cache) {
  const RankRecipe recipe = recipe_of(model, with_cache);
  if (ranks_.hosts_of(crew).back() == 0) {
    return ranks_.load_here(crew, recipe);
  }
  return lead_crew(*network_, ranks_, crew, recipe,
                   {source_of(model.options), [&] { return identify(model); }, loads_++});
}

void Crews::follow(int crew, const ModelFiles& files, const std::function<void()>& on_loaded) {
  Setup setup = *files.setup;
  follow_crew(*network_, ranks_, crew, [&](const std::string& source, bool with_cache) {
    const bool is_starting = with_cache;
    if (is_starting) {
      open_draft_weights(options_, setup.executor.speculation);
    }
    const EngineOptions options = is_starting ? options_ : options_of(source);
    const ModelFiles own = is_starting ? files : ModelFiles::open_update(options);
    const std::unique_ptr<Checkpoint> weights = own.open_weights(options);
    const ModelSupply model{options, own, setup, *weights};
    LoadedRanks loaded{.identity = identify(model)};
    loaded.executor = ranks_.load_here(crew, recipe_of(model, with_cache));
    if (is_starting) {
      on_loaded();
    }
    return loaded;
  });
}

// The model that a server starts with may have another path on each host. An update may not.
std::string Crews::source_of(const EngineOptions& options) const {
  const ModelSource& source = options.source;
  const bool is_first = source.model_path == options_.source.model_path &&
                        source.revision == options_.source.revision;
  return Json::object({{"path", is_first ? Json() : Json(source.model_path)},
                       {"format", static_cast<int>(options.load_format)}})
      .dump();
}

EngineOptions Crews::options_of(const std::string& source) const {
  const Json named = *Json::parse(source);
  EngineOptions options = options_;
  options.tiers.commons = std::make_shared<TierCommons>();
  options.load_format = static_cast<LoadFormat>(named["format"].as_integer());
  if (named["path"].is_string()) {
    options.source.model_path = named["path"].as_string();
    options.source.revision.clear();
  }
  return options;
}

}  // namespace sapwood
