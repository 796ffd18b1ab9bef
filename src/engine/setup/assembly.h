// Builds the parts of an engine from a model's files. Everything here throws a StartupError.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "engine/encoder_loop.h"
#include "engine/engine.h"
#include "engine/setup/generation_config.h"
#include "engine/setup/options.h"
#include "engine/setup/setup.h"
#include "exec/executor.h"
#include "models/embedder.h"
#include "models/registry.h"
#include "sched/scheduler.h"

namespace sapwood {

// The folder with the tokenizer and the chat template. Fetches no weights.
std::filesystem::path resolve_tokenizer(const ModelSource& source);

class Crews;
class TieredCache;

struct ModelFiles {
  // Finds or downloads the files, and reads the configs. Downloads no weights that cannot be
  // served.
  static ModelFiles open(const EngineOptions& options);
  // Only reads the configs.
  static ModelFiles read(const EngineOptions& options, const std::filesystem::path& folder);

  // For weights that replace a server's. Its tokenizer and image processor stay.
  static ModelFiles open_update(EngineOptions options);

  std::unique_ptr<Checkpoint> open_weights(const EngineOptions& options) const;

  std::filesystem::path folder;
  std::filesystem::path tokenizer_folder;  // empty: the engine has no tokenizer
  ModelDescription description;
  GenerationConfig generation;
  Json config;                 // with the overrides
  std::optional<Setup> setup;  // if it had to be chosen ahead of a download, or of several ranks
  std::shared_ptr<const media::ImageProcessor> images{};
  std::shared_ptr<const Embedder> embedder{};  // null for a model that generates

  bool is_encoder() const { return embedder && embedder->encoder; }
};

// The next two share nothing, so they may load at the same time.

struct TextParts {
  static TextParts load(const EngineOptions& options, const ModelFiles& files);

  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<ChatTemplate> chat_template;
};

struct ComputeParts {
  // `wake` calls the engine's thread from its sleep.
  static ComputeParts load(const EngineOptions& options, const ModelFiles& files, Crews& crews,
                           int crew, const std::function<void()>& wake);
  static ComputeParts load_encoder(const EngineOptions& options, const ModelFiles& files,
                                   const Checkpoint& weights, const Crews& crews, int crew);

  std::unique_ptr<Executor> executor;
  std::shared_ptr<TieredCache> tiers;  // null if the cache is on the device alone
  std::unique_ptr<Scheduler> scheduler;
  ModelInfo info;
  EncoderParts encoder{};  // in place of the executor and the scheduler

  // What the executor was built from.
  Setup setup{};
  std::shared_ptr<const Checkpoint> weights{};
  Crews* crews = nullptr;
  int crew = 0;
};

// What every kind of model says of itself in the same way.
ModelInfo info_without_limits(const EngineOptions& options, const ModelFiles& files,
                              const Setup& setup, const Backend& backend);

// Refuses the flags that an embedder or a classifier cannot follow.
void check_embedding_options(const EngineOptions& options, const ModelFiles& files);

// Null for a model that generates.
std::shared_ptr<const Readout> load_readout(const EngineOptions& options, const ModelFiles& files,
                                            const Checkpoint& weights);

}  // namespace sapwood
