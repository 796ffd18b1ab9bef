// `sapwood tune`: times the kernels for a model's experts, and stores the choice for later servers.
#include "backend/cuda/backend.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "engine/setup/tuning.h"
#include "models/registry.h"

namespace sapwood::cli {
namespace {

std::string format_tuning(const Tuning& tuning) {
  std::string text = sapwood::format(
      "{} on {}\n\nTokens  Chosen      Microseconds, the cost model's choice first\n", tuning.key,
      tuning.device);
  for (const Tuning::Batch& batch : tuning.batches) {
    text += sapwood::format("{:>6}  {:<10}", batch.tokens, batch.best().kernel);
    for (const auto& [kernel, seconds] : batch.times) {
      text += sapwood::format("  {} {:.1f}", kernel, 1e6 * seconds);
    }
    text += '\n';
  }
  return text;
}

}  // namespace

void run_tune(const Settings& settings) {
  const EngineOptions& options = settings.engine;
  if (options.deterministic) {
    throw StartupError(
        "--enable-deterministic-inference fixes the kernels, so there are none to tune");
  }
  const std::filesystem::path folder = resolve_model({.path_or_id = options.source.model_path,
                                                      .revision = options.source.revision,
                                                      .needs_weights = false});
  const ModelDescription model = describe_model(Config::read(folder, options.config_overrides));
  const Setup setup = choose_setup(options, model.context_tokens, cuda::probe);
  const std::string& tables = setup.executor.backend.tuning_folder;
  if (tables.empty()) {
    throw StartupError("there is no home folder to keep tables in; name one with --tuning-path");
  }
  const Quantization quantization(model.quantization, options.quantization, /*dummy_weights=*/true);
  const std::vector<Tuning> tunings = tune_experts(setup, model.build, *quantization.open_dummy(0));
  if (tunings.empty()) {
    print("There is nothing to tune: only experts on a GPU have a choice of kernels.\n");
  }
  for (const Tuning& tuning : tunings) {
    print(format_tuning(tuning));
    print(sapwood::format("\nWrote {}\n", tuning.table().save(tables).string()));
  }
}

}  // namespace sapwood::cli
