// Builds the parts of an engine that only embedders and classifiers have.
#include "engine/readout.h"
#include "engine/setup/assembly.h"
#include "engine/setup/backends.h"
#include "engine/setup/capacity.h"
#include "engine/setup/crews.h"
#include "engine/setup/mesh_setup.h"
#include "exec/mesh/encoder_ranks.h"

namespace sapwood {

ComputeParts ComputeParts::load_encoder(const EngineOptions& options, const ModelFiles& files,
                                        const Checkpoint& weights, const Crews& crews, int crew) {
  const Embedder& embedder = *files.embedder;
  const Setup& setup = *files.setup;
  const ExecutorOptions executor = encoder_options(setup);
  const BackendOptions& limits = executor.backend;
  ComputeParts parts;
  parts.encoder = {.step_rows = limits.max_rows,
                   .step_tokens = setup.executor.backend.max_tokens,
                   .pipeline_depth = setup.scheduler.pipeline_depth};
  const BackendChoice backend = backend_for(setup.device);
  parts.encoder.executor =
      load_encoder_ranks(crews.ranks().seats_here(crew),
                         {backend.make, weights, embedder.encoder, embedder.poolings, executor});
  ModelInfo& info = parts.info;
  info = info_without_limits(options, files, setup, parts.encoder.executor->backend());
  info.context_tokens = limits.context_tokens;
  info.max_prompt_tokens = limits.context_tokens;
  info.cache_tokens = int64_t{limits.max_tokens} * parts.encoder.pipeline_depth;
  info.page_tokens = limits.page_tokens;
  info.step_tokens = parts.encoder.step_tokens;
  info.max_running_requests = limits.max_rows * parts.encoder.pipeline_depth;
  info.readout = load_readout(options, files, weights);
  return parts;
}

void check_embedding_options(const EngineOptions& options, const ModelFiles& files) {
  if (files.embedder && options.speculation.algorithm != DraftAlgorithm::kNone) {
    throw StartupError("--speculative-algorithm needs a model that generates text");
  }
  if (files.embedder && options.adapters.any()) {
    throw StartupError("--enable-lora needs a model that generates text");
  }
  if (files.is_encoder()) {
    check_encoder_modes(mesh_of(options.mesh));
  }
  if (files.is_encoder() && (options.tiers.enabled || !options.tiers.storage.backend.empty())) {
    throw StartupError("--enable-hierarchical-cache needs a cache, and this model keeps none");
  }
}

std::shared_ptr<const Readout> load_readout(const EngineOptions& options, const ModelFiles& files,
                                            const Checkpoint& weights) {
  const bool is_dummy = options.load_format == LoadFormat::kDummy;
  return files.embedder ? std::make_shared<Readout>(*files.embedder, weights, is_dummy) : nullptr;
}

}  // namespace sapwood
