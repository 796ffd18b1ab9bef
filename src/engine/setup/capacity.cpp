#include "engine/setup/capacity.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "backend/cuda/backend.h"
#include "backend/ref/host_limits.h"
#include "base/arithmetic.h"
#include "checkpoint/quantization.h"
#include "engine/adapter_library.h"
#include "engine/setup/backends.h"
#include "engine/setup/mesh_setup.h"
#include "engine/setup/speculation.h"
#include "engine/tiers/tier_plan.h"
#include "exec/encoder_executor.h"
#include "models/embedder.h"

namespace sapwood {
namespace {

constexpr int64_t kGib = int64_t{1} << 30;

Setup choose_setup_for(const PlannedDevice& device, EngineOptions options, int context_tokens) {
  if (device.gpu.empty()) {
    return choose_setup(options, context_tokens, cuda::probe);
  }
  if (options.device != Device::kAuto && options.device != Device::kCuda) {
    throw StartupError("--gpu cannot go with --device {}", backend_for(options.device).name);
  }
  options.device = Device::kCuda;
  return choose_setup(options, context_tokens, [](int /*device_index*/) { return Ok{}; });
}

ExecutorOptions planning_for(const PlannedDevice& device, ExecutorOptions options) {
  options.backend.planned_device = device.gpu.empty() ? BackendOptions::kLocalDevice : device.gpu;
  options.backend.planned_memory_bytes = static_cast<int64_t>(device.memory_gib.value_or(0) * kGib);
  return options;
}

std::unique_ptr<Checkpoint> open_dummy(const EngineOptions& options,
                                       const ModelDescription& model) {
  return Quantization(model.quantization, options.quantization, /*dummy_weights=*/true)
      .open_dummy(0);
}

Footprint count(const Setup& setup, const ModelFactory& build, const Checkpoint& weights,
                const PlannedDevice& device) {
  const ExecutorOptions options = planning_for(device, setup.executor);
  return Executor::plan(backend_for(setup.device).make(options.backend), weights, build, options);
}

// Of the stage that has the least room for a cache. Gives `setup` the outline that stages need.
Footprint count_stages(Setup& setup, const ModelFactory& build, const Checkpoint& weights,
                       const PlannedDevice& device) {
  Setup counted = setup;
  Mesh& mesh = counted.executor.mesh;
  mesh.stages = 1;
  mesh.stage = 0;
  counted.executor.machines = 1;
  setup.executor.outline = count(counted, build, weights, device).outline;
  counted = setup;
  std::vector<Footprint> stages;
  for (mesh.stage = 0; mesh.stage < mesh.stages; ++mesh.stage) {
    stages.push_back(count(counted, build, weights, device));
  }
  return std::ranges::max(stages, {}, [](const Footprint& stage) {
    return std::tuple(stage.missing_bytes, -stage.cache_tokens, stage.memory.allocated_bytes);
  });
}

// Each would help, and the first may be enough.
std::vector<std::string> remedies(const Setup& setup, const Footprint& footprint) {
  std::vector<std::string> remedies;
  if (setup.executor.memory_fraction.value_or(1) < 1) {
    remedies.emplace_back("raise --mem-fraction-static");
  }
  if (footprint.memory.allocated_bytes - footprint.weight_bytes > footprint.missing_bytes) {
    remedies.emplace_back(
        "lower --chunked-prefill-size, --max-running-requests or --context-length");
  }
  if (setup.executor.backend.dtype == DType::kF32) {
    remedies.emplace_back("pass --dtype bfloat16");
  }
  // One more GiB leaves room for a cache.
  const int64_t moved_bytes = footprint.missing_bytes + kGib;
  if (setup.device == Device::kCuda && footprint.weight_bytes > moved_bytes) {
    remedies.push_back(format("pass --cpu-offload-gb {} or more",
                              ceil_div(footprint.memory.offloaded_bytes + moved_bytes, kGib)));
  }
  if (setup.device == Device::kCuda && setup.executor.backend.device_ranks == 1 &&
      !footprint.layout.groups.empty()) {
    remedies.emplace_back("divide it between more GPUs with --tp-size or --pp-size");
  }
  remedies.emplace_back("use a smaller model");
  return remedies;
}

// That of the host's pages, if there are any.
CacheLayout undivided_layout(EngineOptions options, const ModelDescription& model,
                             const CapacityPlan& plan) {
  if (!options.tiers.enabled || plan.setup.executor.mesh.replica_ranks() == 1) {
    return plan.footprint.layout;
  }
  options.mesh = {};
  options.device = plan.setup.device;
  return plan_capacity(options, model, {}).footprint.layout;
}

}  // namespace

std::string CapacityPlan::obstacle() const {
  if (footprint.missing_bytes == 0) {
    return "";
  }
  const DeviceMemory& memory = footprint.memory;
  return format(
      "not enough memory: weights of {} and workspaces of {} need {} more than the server may take "
      "of the {} on {}; {}",
      format_bytes(footprint.weight_bytes),
      format_bytes(memory.allocated_bytes - footprint.weight_bytes),
      format_bytes(footprint.missing_bytes), format_bytes(memory.total_bytes), footprint.device,
      join(remedies(setup, footprint), ", or "));
}

CapacityPlan plan_capacity(const EngineOptions& options, const ModelDescription& model,
                           const PlannedDevice& device) {
  const int longest = std::max(model.context_tokens, model.extended_context_tokens);
  Setup setup =
      choose_setup_for(device, options, options.context_tokens ? longest : model.context_tokens);
  setup.executor.speculation = choose_speculation(options, model);
  setup.executor.vision = model.vision;
  setup.executor.image_cache_tokens = options.images.cache_tokens;
  setup.executor.adaptation = choose_adaptation(options.adapters);
  setup.scheduler.max_adapters = options.adapters.max_on_device;
  BackendOptions& backend = setup.executor.backend;
  backend.offloaded_expert_bytes = setup.offload_bytes;
  const std::unique_ptr<Checkpoint> weights = open_dummy(options, model);
  const auto count_rank = [&] {
    return setup.executor.mesh.stages > 1 ? count_stages(setup, model.build, *weights, device)
                                          : count(setup, model.build, *weights, device);
  };
  Footprint footprint = count_rank();
  // Only a count of the whole model shows whether its experts are enough.
  if (footprint.memory.offloaded_bytes < setup.offload_bytes) {
    backend.offloaded_dense_bytes = setup.offload_bytes - footprint.memory.offloaded_bytes;
    footprint = count_rank();
  }
  return {std::move(setup), std::move(footprint)};
}

ExecutorOptions encoder_options(const Setup& setup) {
  ExecutorOptions options = setup.executor;
  BackendOptions& limits = options.backend;
  limits.offloaded_dense_bytes = setup.offload_bytes;
  limits.max_tokens = std::max(limits.max_tokens, limits.context_tokens);
  return options;
}

CapacityPlan plan_capacity(const EngineOptions& options, const Embedder& embedder,
                           const PlannedDevice& device) {
  Setup setup = choose_setup_for(device, options, embedder.model.context_tokens);
  const ExecutorOptions counted = planning_for(device, encoder_options(setup));
  Footprint footprint = EncoderExecutor::plan(backend_for(setup.device).make(counted.backend),
                                              *open_dummy(options, embedder.model),
                                              embedder.encoder, embedder.poolings, counted);
  return {std::move(setup), std::move(footprint)};
}

Setup choose_fitting_setup(const EngineOptions& options, const ModelDescription& model) {
  const CapacityPlan plan = plan_capacity(options, model, {});
  if (const std::string obstacle = plan.obstacle(); !obstacle.empty()) {
    throw StartupError("{}", obstacle);
  }
  const bool on_gpu = plan.setup.device == Device::kCuda;
  const Mesh& mesh = plan.setup.executor.mesh;
  const int64_t offloaded_bytes =
      plan.footprint.memory.offloaded_bytes * (mesh.devices() / plan.setup.executor.machines);
  if (const int64_t free_bytes = ref::host_memory().free_bytes; offloaded_bytes > free_bytes) {
    throw StartupError("--cpu-offload-gb needs {} of host memory, but only {} is free",
                       format_bytes(offloaded_bytes), format_bytes(free_bytes));
  }
  check_tiers(options, undivided_layout(options, model, plan), plan.footprint.limits.pages,
              on_gpu ? (ref::host_memory().free_bytes - offloaded_bytes) / mesh.schedulers()
                     : spare_beside_ranks(plan.footprint.memory, plan.setup.executor));
  return plan.setup;
}

}  // namespace sapwood
