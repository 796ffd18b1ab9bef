// Runs the scheduler's plans on one back end. It owns the model, the cache pools, the activations
// and each slot's device state, all allocated at start-up. One thread at a time may use it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "exec/footprint.h"
#include "exec/speculation/options.h"
#include "format/cache_layout.h"
#include "layers/adaptation.h"
#include "layers/model.h"
#include "ops/backend.h"
#include "ops/comm.h"
#include "ops/device_cache.h"
#include "step/picture.h"
#include "step/plan.h"

namespace sapwood {

struct VisionSettings;
class DeviceAdapters;

struct ExecutorOptions {
  // What the back end was made with. `max_rows` is the number of slots (--max-running-requests) and
  // `max_tokens` is the size of a step (--chunked-prefill-size). Padding stays within both.
  BackendOptions backend;
  std::optional<double> memory_fraction;    // --mem-fraction-static
  std::optional<int64_t> max_cache_tokens;  // --max-total-tokens
  int max_graph_rows = 256;                 // --cuda-graph-max-bs; 0: no graphs
  bool graphs_on_host = false;              // pads and replays on a host too, for tests
  Mesh mesh{};
  Comm* comm = nullptr;        // to the other ranks, if there are any
  int machines = 1;            // that have equal shares of the mesh's ranks
  int micro_batch_tokens = 0;  // the fewest; 0: steps are not cut
  Outline outline{};           // only a stage needs it
  std::optional<SpeculationOptions> speculation{};
  std::shared_ptr<const VisionSettings> vision{};  // null: prompts have no pictures
  std::optional<int> image_cache_tokens{};
  std::optional<AdaptationOptions> adaptation{};
};

class Executor {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  // Builds the model, then plans, logs and allocates all memory. Throws a StartupError. The
  // checkpoint is not needed afterwards.
  static std::unique_ptr<Executor> load(std::unique_ptr<Backend> backend,
                                        const Checkpoint& checkpoint, const ModelFactory& build,
                                        const ExecutorOptions& options);

  // As `load`, but no step may be launched before `restore_cache`.
  static std::unique_ptr<Executor> load_without_cache(std::unique_ptr<Backend> backend,
                                                      const Checkpoint& checkpoint,
                                                      const ModelFactory& build,
                                                      const ExecutorOptions& options);

  // Takes the steps of `load` on a back end that only plans.
  static Footprint plan(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                        const ModelFactory& build, const ExecutorOptions& options);

  // Waits for the steps in flight.
  virtual ~Executor() = default;

  virtual const Backend& backend() const = 0;
  virtual const CacheLayout& layout() const = 0;
  virtual const StepLimits& limits() const = 0;
  // Positions that the cache holds for sequences that share nothing: that of the largest pool.
  virtual int64_t cache_tokens() const = 0;
  // One line for each distinct choice: "linear 4096 -> 6144: ..."
  virtual const std::vector<std::string>& kernels() const = 0;
  // The caller starts a plan's restores, through these, before it launches the plan. There is one
  // for each rank, stage by stage.
  virtual std::vector<DeviceCache> device_caches() = 0;
  // The caller has this prepare each plan, too. Null unless adapters are served.
  virtual DeviceAdapters* adapters() { return nullptr; }
  virtual int64_t weight_bytes() const { return 0; }
  // Of the weights as they lie on the devices of this process. No step may be in flight.
  virtual uint64_t weight_checksum() { return 0; }

  // Both need that no step is in flight. The first frees the pools and the graphs. The second takes
  // pools with these numbers of pages, or throws a StartupError.
  virtual void release_cache() {}
  virtual void restore_cache(const std::vector<int>& /*pages*/) {}

  // Comes before the launch of each plan that feeds known tokens of a request with pictures. They
  // must live until that launch returns.
  virtual void attach(RequestId /*request*/, const PromptPictures& /*pictures*/) {}

  // Queues a step, and keeps no reference to the plan. On a host back end the step has run by the
  // time this returns. A plan may have no rows.
  //
  // A step with masked rows stops at its logits. The caller then gets room for a mask of each, in
  // the order of the plan, and calls `resume` once they are written. Until then it may collect
  // earlier steps, and may launch none. Bit t % 32 of a mask's word t / 32 allows token t.
  virtual std::span<uint32_t> launch(const StepPlan& plan) = 0;
  virtual void resume() = 0;
  // If that step verifies drafts, waits for each masked row's tree. Each of their tokens then has a
  // mask, for what may follow it.
  virtual std::vector<DraftedToken> masked_trees() { return {}; }

  // Waits for the oldest step in flight.
  virtual StepResult collect() = 0;
};

}  // namespace sapwood
