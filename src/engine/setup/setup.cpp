#include "engine/setup/setup.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/log.h"
#include "engine/setup/gpu_ranks.h"
#include "engine/setup/mesh_setup.h"

namespace sapwood {
namespace {

struct BatchDefaults {
  int chunk_tokens;
  int unchunked_tokens;
  int running_requests;
};

// A CPU is bound by arithmetic from a few dozen rows on, so larger steps only delay the streams.
constexpr BatchDefaults kHostDefaults{512, 4096, 64};
constexpr BatchDefaults kGpuDefaults{8192, 16384, 1024};

Device choose_device(const EngineOptions& options, const GpuProbe& probe) {
  if (options.device == Device::kCpu || options.device == Device::kRef) {
    return options.device;
  }
  const bool demanded = options.device == Device::kCuda;
  if (options.precision == Precision::kFloat32) {
    if (demanded) {
      throw StartupError("--dtype float32 runs on --device cpu and ref only, not on cuda");
    }
    log_info("using the CPU, which alone runs --dtype float32");
    return Device::kCpu;
  }
  const Status usable = probe(options.device_index);
  if (usable) {
    return Device::kCuda;
  }
  if (demanded) {
    throw StartupError("--device cuda cannot be used: {}", usable.error().message);
  }
  log_info("using the CPU: {}", usable.error().message);
  return Device::kCpu;
}

DType choose_dtype(Precision precision) {
  if (precision == Precision::kFloat16) {
    log_warning("--dtype float16 runs as bfloat16, which has a wider range and 3 fewer bits");
  }
  return precision == Precision::kFloat32 ? DType::kF32 : DType::kBF16;
}

int64_t choose_offload_bytes(const EngineOptions& options, bool on_gpu) {
  if (options.offload_gib > 0 && !on_gpu) {
    log_info("--cpu-offload-gb has no effect: on the CPU, all weights are in host memory");
  }
  return on_gpu ? static_cast<int64_t>(options.offload_gib * (1 << 30)) : 0;
}

std::string choose_tuning_folder(const EngineOptions& options) {
  if (!options.tuning_path.empty()) {
    return options.tuning_path;
  }
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache != nullptr && *cache != '\0') {
    return format("{}/sapwood/tuning", cache);
  }
  const char* home = std::getenv("HOME");
  return home != nullptr ? format("{}/.cache/sapwood/tuning", home) : "";
}

int choose_context(const EngineOptions& options, int model_tokens) {
  const int tokens = options.context_tokens.value_or(model_tokens);
  if (tokens > model_tokens) {
    throw StartupError(
        "--context-length {} is more than the model's {} tokens; to go beyond them, set "
        "rope_scaling or max_position_embeddings with --json-model-override-args",
        tokens, model_tokens);
  }
  return tokens;
}

bool chunks_prompts(const EngineOptions& options) {
  return options.chunk_tokens.value_or(1) > 0;
}

int choose_step_tokens(const EngineOptions& options, const BatchDefaults& defaults) {
  if (!chunks_prompts(options)) {
    return options.max_prefill_tokens.value_or(defaults.unchunked_tokens);
  }
  const int chunk_tokens = options.chunk_tokens.value_or(defaults.chunk_tokens);
  return std::min(chunk_tokens, options.max_prefill_tokens.value_or(chunk_tokens));
}

// Every running request takes at least one token of each step.
int choose_slots(const EngineOptions& options, const BatchDefaults& defaults, int step_tokens) {
  if (options.max_running_requests > step_tokens) {
    log_warning("--max-running-requests is lowered to {}, the tokens in one step", step_tokens);
  }
  return std::min(options.max_running_requests.value_or(defaults.running_requests), step_tokens);
}

struct Sizes {
  int step_tokens;
  int slots;
  int context_tokens;
};

ExecutorOptions choose_execution(const EngineOptions& options, const Mesh& mesh, Sizes sizes) {
  const HostOptions& hosts = options.mesh.hosts;
  return {
      .backend = {.dtype = choose_dtype(options.precision),
                  .page_tokens = options.page_tokens,
                  .max_rows = sizes.slots,
                  .max_tokens = sizes.step_tokens,
                  .context_tokens = sizes.context_tokens,
                  .threads = choose_rank_threads(options),
                  .device_index = options.device_index,
                  .cache_code = choose_cache_code(options),
                  .deterministic = options.deterministic,
                  .tuning_folder = choose_tuning_folder(options)},
      .memory_fraction = options.memory_fraction,
      .max_cache_tokens = options.max_cache_tokens,
      .max_graph_rows = options.disable_graphs ? 0 : std::min(options.max_graph_rows, sizes.slots),
      .graphs_on_host = options.graphs_on_host,
      .mesh = mesh,
      .machines = std::max(hosts.hosts / hosts.machine_hosts, 1),
      // Halves that overlap are not cut further.
      .micro_batch_tokens =
          mesh.traffic.overlaps_two_batches ? 0 : options.mesh.micro_batch_tokens};
}

SchedulerOptions choose_scheduling(const EngineOptions& options, bool on_gpu) {
  const bool overlaps = !options.disable_overlap && (on_gpu || options.overlap_on_host);
  return {.policy = options.policy,
          .seed = static_cast<uint64_t>(options.seed.value_or(0)),
          .pipeline_depth = overlaps ? Executor::kMaxStepsInFlight : 1,
          .prefix_cache = !options.disable_prefix_cache,
          .chunked_prefill = chunks_prompts(options),
          .conservativeness = static_cast<float>(options.conservativeness)};
}

}  // namespace

// A bfloat16 cache is the default, and float32 weights have no kernels for one.
CacheCode choose_cache_code(const EngineOptions& options) {
  if (options.cache_type == CacheType::kBFloat16 && options.precision == Precision::kFloat32) {
    throw StartupError("--kv-cache-dtype bfloat16 cannot go with --dtype float32; use auto");
  }
  return options.cache_type == CacheType::kFp8       ? CacheCode::kE4M3
         : options.cache_type == CacheType::kFp8E5M2 ? CacheCode::kE5M2
                                                     : CacheCode::kNone;
}

Setup choose_setup(const EngineOptions& options, int model_context_tokens, const GpuProbe& probe) {
  if (!std::has_single_bit(static_cast<unsigned>(options.page_tokens))) {
    throw StartupError("--page-size must be a power of two, not {}", options.page_tokens);
  }
  const int context_tokens = choose_context(options, model_context_tokens);
  const Device device = choose_device(options, probe);
  const bool on_gpu = device == Device::kCuda;
  const Mesh mesh = choose_mesh(options);
  const BatchDefaults& defaults = on_gpu ? kGpuDefaults : kHostDefaults;
  const int step_tokens = choose_step_tokens(options, defaults);
  const int slots = choose_slots(options, defaults, step_tokens);
  Setup setup{
      .device = device,
      .offload_bytes = choose_offload_bytes(options, on_gpu),
      .executor = choose_execution(
          options, mesh,
          {.step_tokens = step_tokens, .slots = slots, .context_tokens = context_tokens}),
      .scheduler = choose_scheduling(options, on_gpu),
  };
  if (on_gpu) {
    place_on_gpus(options, probe, setup.executor);
  }
  return setup;
}

}  // namespace sapwood
