#include "engine/setup/assembly.h"

#include <utility>

#include "backend/cuda/backend.h"
#include "base/log.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "engine/setup/backends.h"
#include "engine/setup/capacity.h"
#include "engine/setup/crews.h"
#include "engine/setup/images.h"
#include "engine/setup/mesh_setup.h"
#include "engine/setup/speculation.h"
#include "engine/tiers/model_identity.h"
#include "engine/tiers/tiered_cache.h"

namespace sapwood {
namespace {

const std::string& tokenizer_path(const ModelSource& source) {
  return source.tokenizer_path.empty() ? source.model_path : source.tokenizer_path;
}

std::filesystem::path find_tokenizer(const EngineOptions& options,
                                     const std::filesystem::path& model_folder) {
  if (options.skip_tokenizer) {
    return {};
  }
  const bool is_models_own = options.source.tokenizer_path.empty();
  std::filesystem::path folder = is_models_own ? model_folder : resolve_tokenizer(options.source);
  if (gguf::is_model_file(folder) || Tokenizer::exists_in(folder)) {
    return folder;
  }
  if (is_models_own && options.load_format == LoadFormat::kDummy) {
    log_info("{} has no tokenizer.json, so prompts must be token ids", folder.string());
    return {};
  }
  throw StartupError(
      "{} has no tokenizer.json or tiktoken.model; name a folder that has one with "
      "--tokenizer-path, or serve token ids with --skip-tokenizer-init",
      folder.string());
}

Quantization quantization_of(const EngineOptions& options, const ModelDescription& model) {
  return {model.quantization, options.quantization, options.load_format == LoadFormat::kDummy};
}

ModelInfo summarize(const EngineOptions& options, const ModelFiles& files, const Setup& setup,
                    const Executor& executor, const Scheduler& scheduler) {
  ModelInfo info = info_without_limits(options, files, setup, executor.backend());
  info.context_tokens = executor.limits().context_tokens;
  info.max_prompt_tokens = scheduler.max_sequence_tokens();
  info.cache_tokens = executor.cache_tokens();
  info.page_tokens = executor.layout().page_tokens;
  info.step_tokens = executor.limits().step_tokens;
  info.max_running_requests = executor.limits().slots;
  info.default_sampling = files.generation.sampling;
  info.speculates = setup.executor.speculation.has_value();
  info.images = files.images;
  return info;
}

void check_room_for_requests(const ModelInfo& info) {
  if (info.max_prompt_tokens == 0) {
    throw StartupError(
        "a cache of {} tokens is too small for any request; raise --max-total-tokens or "
        "--mem-fraction-static",
        info.cache_tokens);
  }
  if (info.max_prompt_tokens < info.context_tokens) {
    log_info("the cache limits a sequence to {} tokens, of a context of {}", info.max_prompt_tokens,
             info.context_tokens);
  }
}

}  // namespace

std::filesystem::path resolve_tokenizer(const ModelSource& source) {
  // A revision names a commit of the model's repository, not of another one.
  const std::string& path = tokenizer_path(source);
  return resolve_model({.path_or_id = path,
                        .revision = path == source.model_path ? source.revision : "",
                        .needs_weights = false});
}

ModelInfo info_without_limits(const EngineOptions& options, const ModelFiles& files,
                              const Setup& setup, const Backend& backend) {
  return {.model_path = options.source.model_path,
          .tokenizer_path = tokenizer_path(options.source),
          .model_type = files.description.model_type,
          .architectures = files.description.architectures,
          .device = backend_for(setup.device).name,
          .device_description = backend.description(),
          .dtype = std::string(dtype_name(setup.executor.backend.dtype)),
          .vocabulary = files.description.vocabulary,
          .weight_version = options.weight_version};
}

ModelFiles ModelFiles::read(const EngineOptions& options, const std::filesystem::path& folder) {
  const Config config = Config::read(folder, options.config_overrides);
  const auto embedder = describe_embedder(config, folder, options.is_embedding);
  ModelFiles files{.folder = folder,
                   .description = embedder ? embedder->model : describe_model(config),
                   .generation = GenerationConfig::read(folder, config),
                   .config = config.json()};
  quantization_of(options, files.description);  // refuses a scheme ahead of its download
  files.embedder = embedder;
  check_embedding_options(options, files);
  files.images = open_image_processor(options.images, folder, files.description);
  files.tokenizer_folder = find_tokenizer(options, folder);
  return files;
}

std::unique_ptr<Checkpoint> ModelFiles::open_weights(const EngineOptions& options) const {
  const Quantization quantization = quantization_of(options, description);
  return options.load_format == LoadFormat::kDummy
             ? quantization.open_dummy(options.seed.value_or(0))
             : quantization.open_checkpoint(folder);
}

ModelFiles ModelFiles::open(const EngineOptions& options) {
  ModelFiles checked;
  const auto check = [&](const std::filesystem::path& folder) {
    checked = read(options, folder);
    if (!checked.is_encoder()) {
      checked.setup = choose_fitting_setup(options, checked.description);
    }
  };
  const std::filesystem::path folder =
      resolve_model({.path_or_id = options.source.model_path,
                     .revision = options.source.revision,
                     .needs_weights = options.load_format != LoadFormat::kDummy,
                     .check_before_weights = check});
  ModelFiles files = folder == checked.folder ? checked : read(options, folder);
  if (files.is_encoder()) {
    files.setup = choose_setup(options, files.embedder->model.context_tokens, cuda::probe);
  } else if (!files.setup && mesh_of(options.mesh).devices() > 1) {
    files.setup = choose_fitting_setup(options, files.description);
  }
  return files;
}

ModelFiles ModelFiles::open_update(EngineOptions options) {
  options.skip_tokenizer = true;
  options.images.required = false;
  options.images.disabled = true;
  return read(options, resolve_model({.path_or_id = options.source.model_path,
                                      .revision = options.source.revision,
                                      .needs_weights = options.load_format != LoadFormat::kDummy}));
}

TextParts TextParts::load(const EngineOptions& options, const ModelFiles& files) {
  if (files.tokenizer_folder.empty()) {
    return {};
  }
  const std::filesystem::path& path = files.tokenizer_folder;
  const std::string& template_file = options.source.chat_template;
  if (gguf::is_model_file(path)) {
    const auto [tokenizer, settings] = gguf::read_tokenizer(path);
    return {Tokenizer::parse(tokenizer, settings, path),
            ChatTemplate::from_settings(settings, template_file)};
  }
  return {Tokenizer::load(path), ChatTemplate::load(path, template_file)};
}

ComputeParts ComputeParts::load(const EngineOptions& options, const ModelFiles& files, Crews& crews,
                                int crew, const std::function<void()>& wake) {
  const std::shared_ptr<const Checkpoint> weights = files.open_weights(options);
  if (files.is_encoder()) {
    return load_encoder(options, files, *weights, crews, crew);
  }
  Setup setup = files.setup ? *files.setup : choose_fitting_setup(options, files.description);
  const Checkpoint* draft_weights = open_draft_weights(options, setup.executor.speculation);
  Fingerprint fingerprint = identify_model(options, files, setup, {weights.get(), draft_weights});
  auto executor = crews.load(crew, {options, files, setup, *weights}, /*with_cache=*/true);
  for (const std::string& kernel : executor->kernels()) {
    log_debug("{}", kernel);
  }

  std::shared_ptr<TieredCache> tiers;
  if (options.tiers.enabled) {
    tiers = std::make_shared<TieredCache>(options.tiers, setup.executor, *executor,
                                          std::move(fingerprint), wake);
    setup.scheduler.host_pages = tiers->host_pages();
  }
  auto scheduler =
      std::make_unique<Scheduler>(executor->layout(), executor->limits(), setup.scheduler);
  ModelInfo info = summarize(options, files, setup, *executor, *scheduler);
  info.readout = load_readout(options, files, *weights);
  check_room_for_requests(info);
  return {.executor = std::move(executor),
          .tiers = std::move(tiers),
          .scheduler = std::move(scheduler),
          .info = std::move(info),
          .setup = std::move(setup),
          .weights = weights,
          .crews = &crews,
          .crew = crew};
}

}  // namespace sapwood
