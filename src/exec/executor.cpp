// Assembles an executor, and moves steps through it. The back end's queue is ordered, so the device
// needs one copy of each message. The host needs one for each step in flight.
#include "exec/executor.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/log.h"
#include "exec/adapters/device_adapters.h"
#include "exec/adjuster.h"
#include "exec/images/image_feed.h"
#include "exec/joint_runner.h"
#include "exec/memory_plan.h"
#include "exec/packing.h"
#include "exec/pool.h"
#include "exec/runner.h"
#include "exec/speculation/speculator.h"
#include "layers/builder.h"
#include "layers/ferry.h"

namespace sapwood {
namespace {

// Prompts are scored this many rows at a time, even where few requests may run at once.
constexpr int kLeastLogitRows = 128;

// Only many long prefix hits in the same step bind more pages, and they are sent ahead of it.
constexpr int kMaxUploadedBindings = 1 << 17;

// A larger model's kernels outlast their launches, so that padding would only cost time.
constexpr int64_t kMostMixedGraphWeightBytes = int64_t{6} << 30;

RunnerLimits runner_limits(const BackendOptions& options) {
  return {
      .slots = options.max_rows + 1,
      .table_pages = ceil_div(options.context_tokens, options.page_tokens),
      .step_rows = std::min(options.max_rows, options.max_tokens),
      .step_tokens = options.max_tokens,
      .logit_rows = std::min(std::max(options.max_rows, kLeastLogitRows), options.max_tokens),
  };
}

StepSizes largest_step(const RunnerLimits& limits, const PackingLimits& packing) {
  return {
      .shape = {.rows = limits.step_rows,
                .tokens = limits.step_tokens,
                .sampled_rows = limits.step_rows},
      .bindings = kMaxUploadedBindings,
      .scored_tokens = limits.step_tokens,
      .scored_samples = limits.step_rows,
      .top_count = LogprobsWanted::kMaxTop,
      .watched_count = LogprobsWanted::kMaxWatched,
      .state_width = packing.state_width,
      .round = {.depth = 1, .width = ceil_div(packing.samples, limits.step_rows)},
      .micro_batches = std::vector<MicroBatch>(packing.micro_batches(limits.step_tokens)),
  };
}

// Ranks, drafts and pictures each take decisions of their own about a step with prompts.
int mixed_graph_tokens(const ExecutorOptions& options, int64_t weight_bytes) {
  const bool is_plain =
      options.mesh.replica_ranks() == 1 && !options.speculation && !options.vision;
  const bool pays = weight_bytes <= kMostMixedGraphWeightBytes;
  return is_plain && pays && options.backend.context_tokens >= kMostPaddingTokens
             ? std::min(kMostMixedTokens, options.backend.max_tokens)
             : 0;
}

std::vector<std::string> list_kernels(const std::vector<Assembly::LabeledOp>& ops) {
  std::vector<std::string> lines;
  for (const auto& [label, op] : ops) {
    std::string line = format("{}: {}", label, op->kernels());
    if (std::ranges::count(lines, line) == 0) {
      lines.push_back(std::move(line));
    }
  }
  return lines;
}

std::string describe(const Retention& retention) {
  switch (retention.kind) {
    case Retention::Kind::kAll:
      return "whole sequences";
    case Retention::Kind::kWindow:
      return format("windows of {}", retention.tokens);
    case Retention::Kind::kSnapshot:
      return "recurrent states";
  }
  SAPWOOD_UNREACHABLE();
}

// The host's side of a step in flight.
struct Flight {
  PackedStep packed;
  Allocation upload;
  Allocation download;
  std::unique_ptr<Fence> fence;
  std::vector<PageCopy> snapshots{};  // taken last, once a round has settled and a draft followed
};

class LocalExecutor final : public Executor {
 public:
  // Allocates all but the cache. Either `start` or `plan` comes next.
  LocalExecutor(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                const ModelFactory& build, const ExecutorOptions& options);
  ~LocalExecutor() override;

  void start(const ExecutorOptions& options);
  Footprint plan(const ExecutorOptions& options);

  const Backend& backend() const override { return *backend_; }
  const CacheLayout& layout() const override { return assembly_.layout; }
  const StepLimits& limits() const override { return limits_.step; }
  int64_t cache_tokens() const override;
  const std::vector<std::string>& kernels() const override { return kernels_; }
  std::vector<DeviceCache> device_caches() override;
  DeviceAdapters* adapters() override { return adapters_.get(); }
  int64_t weight_bytes() const override { return memory_->weight_bytes(); }
  uint64_t weight_checksum() override;
  void release_cache() override;
  void restore_cache(const std::vector<int>& pages) override;

  void attach(RequestId request, const PromptPictures& pictures) override {
    images_->attach(request, pictures);
  }
  std::span<uint32_t> launch(const StepPlan& plan) override;
  void resume() override;
  std::vector<DraftedToken> masked_trees() override {
    return speculator_ ? speculator_->masked_trees() : std::vector<DraftedToken>();
  }
  StepResult collect() override;

 private:
  Outline outline() const;
  void allocate_messages(const StepSizes& largest, MemoryPlan& memory);
  void allocate_cache(const std::vector<int>& pages);

  Upload send(Flight& flight, const StepPlan& plan, std::span<const PageBinding> bindings,
              const Pace& pace = {}, const RoundShape& round = {});
  void bind_ahead(Flight& flight, std::span<const PageBinding> bindings);
  void run(const Flight& flight, const Upload& upload);
  void finish(Flight& flight);
  void check(const PageBinding& binding) const;
  void copy_pages(const std::vector<PageCopy>& copies) const;

  std::unique_ptr<Backend> backend_;  // first, so that it outlives all that it made
  Assembly assembly_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<ImageFeed> images_;  // null if the model sees none
  std::unique_ptr<StepOps> step_ops_;
  std::optional<Adaptation> adaptation_;
  std::unique_ptr<LowRankOp> low_rank_;
  std::unique_ptr<StepResources> resources_;
  std::vector<std::string> kernels_;
  PackingLimits limits_;

  std::unique_ptr<MemoryPlan> memory_;
  std::vector<Pool> pools_;  // by group
  Allocation upload_;
  Allocation download_;
  std::unique_ptr<Runner> runner_;
  std::unique_ptr<JointRunner> joint_;  // null unless steps run beside others
  std::unique_ptr<Adjuster> adjuster_;
  std::unique_ptr<DeviceAdapters> adapters_;
  std::unique_ptr<Speculator> speculator_;  // null if there is no speculation
  std::vector<Flight> flights_;             // step n uses number n modulo their count
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  Flight* awaiting_masks_ = nullptr;
};

LocalExecutor::LocalExecutor(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                             const ModelFactory& build, const ExecutorOptions& options)
    : backend_(std::move(backend)),
      assembly_{.layout = {.page_tokens = options.backend.page_tokens,
                           .lookahead = options.outline.lookahead},
                .mesh = options.mesh,
                .comm = options.comm,
                .outline = options.outline} {
  const RunnerLimits most = runner_limits(options.backend);
  const int context_tokens = options.backend.context_tokens;
  const Builder builder(*backend_, checkpoint, {most.step_tokens, most.logit_rows, context_tokens},
                        assembly_);
  for (const Retention& retention : options.outline.cache_groups) {
    builder.cache_group(retention);
  }
  if (options.adaptation) {
    AdaptationOptions own = *options.adaptation;
    own.must_exist &=
        options.mesh.stages == 1;  // or else the plan of the whole model has seen to it
    assembly_.adaptation = &adaptation_.emplace(std::move(own));
  }
  model_ = build(builder);
  if (options.vision) {
    images_ = std::make_unique<ImageFeed>(*backend_, builder, assembly_, *options.vision,
                                          model_->first_layer());
  }
  if (adaptation_) {
    low_rank_ = backend_->bind_low_rank(adaptation_->spec());
    assembly_.ops.push_back({"adapters", low_rank_.get()});
  }
  std::optional<Drafter> drafter;
  if (options.speculation) {
    drafter.emplace(*backend_, builder, assembly_, *model_, options);
  }
  step_ops_ = backend_->bind_step_ops({model_->vocabulary(), most.logit_rows});
  assembly_.ops.push_back({"step", step_ops_.get()});
  backend_->finish_loading();
  kernels_ = list_kernels(assembly_.ops);

  const bool uses_graphs =
      (!backend_->is_host() || options.graphs_on_host) && Ferry::can_be_captured(options.mesh);
  limits_ = {
      .step = {options.backend.max_rows, most.step_tokens, context_tokens,
               drafter ? options.speculation->largest.positions() : 1},
      .vocabulary = model_->vocabulary(),
      .graph_rows = uses_graphs ? std::min(options.max_graph_rows, most.step_rows) : 0,
      .samples = drafter ? most.logit_rows : most.step_rows,
      .stages = options.mesh.stages,
      .micro_batch_tokens = options.micro_batch_tokens,
      .cuts_rounds = can_cut_rounds(layout()),
  };
  resources_ = std::make_unique<StepResources>(
      StepResources{assembly_, *step_ops_, backend_->activation_dtype()});

  memory_ = std::make_unique<MemoryPlan>(*backend_, options);
  MemoryPlan& memory = *memory_;
  limits_.mixed_graph_tokens = mixed_graph_tokens(options, memory.weight_bytes());
  if (images_) {
    images_->allocate(memory, most.slots, options.image_cache_tokens);
    resources_->images = images_.get();
  }
  runner_ = std::make_unique<Runner>(*backend_, *model_, *resources_, most, memory);
  limits_.state_width = runner_->state_width();
  if (JointRunner::is_needed(options.mesh)) {
    joint_ = std::make_unique<JointRunner>(*backend_, *runner_, *resources_, limits_, memory);
    runner_->join_others(*joint_);
  }
  adjuster_ = std::make_unique<Adjuster>(*backend_, *step_ops_, limits_, memory);
  if (drafter) {
    speculator_ = std::make_unique<Speculator>(*backend_, std::move(*drafter), *options.speculation,
                                               limits_, *runner_, *adjuster_, *resources_, memory);
  }
  if (adaptation_) {
    resources_->low_rank = low_rank_.get();
    adapters_ = DeviceAdapters::make(*backend_, *adaptation_, options.outline.projections,
                                     most.slots, resources_->adapters, memory);
  }
  allocate_messages(largest_step(most, limits_), memory);
}

LocalExecutor::~LocalExecutor() {
  if (awaiting_masks_ != nullptr) {
    awaiting_masks_->fence->place();
  }
  for (; collected_ < launched_; ++collected_) {
    flights_[collected_ % kMaxStepsInFlight].fence->wait();
  }
}

void LocalExecutor::allocate_messages(const StepSizes& largest, MemoryPlan& memory) {
  upload_ = memory.allocate("upload", Upload(Arena(), largest).bytes);
  download_ = memory.allocate("download", Download(Arena(), largest).bytes);
  for (int flight = 0; flight < kMaxStepsInFlight; ++flight) {
    flights_.push_back({
        .packed = PackedStep(limits_),
        .upload = {backend_->allocate_staging(upload_.bytes), upload_.bytes},
        .download = {backend_->allocate_staging(download_.bytes), download_.bytes},
        .fence = backend_->make_fence(),
    });
  }
}

void LocalExecutor::allocate_cache(const std::vector<int>& pages) {
  limits_.step.pages = pages;
  limits_.step.slots = usable_slots(layout(), limits_.step.pages, limits_.step.slots);
  limits_.graph_rows = std::min(limits_.graph_rows, limits_.step.slots);
  for (const CacheGroup& group : layout().groups) {
    pools_.emplace_back(*backend_, group, limits_.step.pages[pools_.size()]);
  }
}

Outline LocalExecutor::outline() const {
  Outline outline = assembly_.outline;
  outline.cache_groups.resize(layout().groups.size());
  std::ranges::transform(layout().groups, outline.cache_groups.begin(), &CacheGroup::retention);
  outline.lookahead = layout().lookahead;
  if (adaptation_) {
    outline.projections = adaptation_->projections();
  }
  return outline;
}

Footprint LocalExecutor::plan(const ExecutorOptions& options) {
  const int64_t missing_bytes =
      missing_cache_bytes(layout(), options, backend_->memory(), backend_->is_host());
  if (missing_bytes == 0) {
    allocate_cache(plan_cache(layout(), options, backend_->memory(), backend_->is_host()));
  }
  return {.device = backend_->description(),
          .memory = backend_->memory(),
          .weight_bytes = memory_->weight_bytes(),
          .uses = memory_->uses(),
          .layout = layout(),
          .limits = limits(),
          .cache_tokens = cache_tokens(),
          .missing_bytes = missing_bytes,
          .outline = outline(),
          .traffic = runner_->count_traffic()};
}

void LocalExecutor::start(const ExecutorOptions& options) {
  log_info("memory: {}", memory_->summary());
  restore_cache(plan_cache(layout(), options, backend_->memory(), backend_->is_host()));
}

void LocalExecutor::release_cache() {
  SAPWOOD_CHECK(launched_ == collected_);
  runner_->forget_graphs();
  if (speculator_) {
    speculator_->forget_graphs();
  }
  if (images_) {
    images_->forget();
  }
  resources_->planes.clear();
  resources_->arrivals = {};
  pools_.clear();
}

void LocalExecutor::restore_cache(const std::vector<int>& pages) {
  SAPWOOD_CHECK(pools_.empty());
  allocate_cache(pages);
  std::vector<PageBinding> spare_pages;
  const int padded_tokens =
      std::min(std::max(limits().max_advance, kMostPaddingTokens), limits().context_tokens);
  for (const CacheGroup& group : layout().groups) {
    const auto index = static_cast<int>(&group - layout().groups.data());
    const Pool& pool = pools_[index];
    for (int entry = 0; entry * layout().page_tokens < padded_tokens; ++entry) {
      spare_pages.push_back({index, limits_.spare_slot(), entry, pool.spare_page()});
    }
    log_info("cache: {} pages of {} tokens for {}, {}", pool.pages(), layout().page_tokens,
             describe(group.retention), format_bytes(Pool::bytes(group, pool.pages())));
  }
  for (const Assembly::Claim& claim : assembly_.claims) {
    resources_->planes.push_back(pools_[claim.group].view(claim.plane, claim.layer));
  }
  bind_ahead(flights_.front(), spare_pages);
  if (speculator_) {
    speculator_->start();
  }
}

int64_t LocalExecutor::cache_tokens() const {
  int64_t pages = 0;
  for (size_t group = 0; group < pools_.size(); ++group) {
    if (layout().groups[group].retention.kind != Retention::Kind::kSnapshot) {
      pages = std::max<int64_t>(pages, pools_[group].pages());
    }
  }
  return pages * layout().page_tokens;
}

uint64_t LocalExecutor::weight_checksum() {
  uint64_t sum = 0;
  for (const Region region : backend_->weights()) {
    sum = scramble(sum) + backend_->checksum(region);
  }
  return sum;
}

std::vector<DeviceCache> LocalExecutor::device_caches() {
  DeviceCache cache{.backend = backend_.get(),
                    .arrivals = &resources_->arrivals,
                    .layout = layout(),
                    .stage = assembly_.mesh.stage};
  for (const Pool& pool : pools_) {
    cache.planes.push_back(pool.planes());
  }
  for (const auto& [group, plane, layer, heads, cuts] : assembly_.claims) {
    cache.layers.push_back({group, plane, layer, cuts});
  }
  return {cache};
}

std::span<uint32_t> LocalExecutor::launch(const StepPlan& plan) {
  SAPWOOD_CHECK(launched_ - collected_ < kMaxStepsInFlight && awaiting_masks_ == nullptr);
  Flight& flight = flights_[launched_++ % kMaxStepsInFlight];

  std::span<const PageBinding> bindings = plan.bindings;
  for (const PageBinding& binding : bindings) {
    check(binding);
  }
  while (bindings.size() > kMaxUploadedBindings) {
    bind_ahead(flight, bindings.first(kMaxUploadedBindings));
    bindings = bindings.subspan(kMaxUploadedBindings);
  }

  copy_pages(plan.copies_before);
  const Pace own_pace = Pace::of(plan, limits_.graph_rows);
  const Pace pace = joint_ ? joint_->agree(own_pace) : own_pace;
  const Upload upload = send(flight, plan, bindings, pace,
                             speculator_ ? speculator_->choose(plan, pace) : RoundShape());
  if (joint_) {
    joint_->prepare(flight.packed, Upload(flight.upload.arena(), flight.packed.sizes()).rows);
  }
  if (plan.rows.empty() && assembly_.mesh.attention_groups == 1) {  // or the others need its ranks
    runner_->bind_pages(flight.packed.sizes(), upload);
  } else if (images_) {
    images_->open(plan, flight.packed);
    run(flight, upload);
    images_->close();
  } else {
    run(flight, upload);
  }
  flight.snapshots = plan.copies_after;
  if (flight.packed.sizes().is_adjusted) {
    adjuster_->prepare(plan, flight.packed);
    if (!adjuster_->masks().empty()) {
      awaiting_masks_ = &flight;
      return adjuster_->masks();
    }
  }
  finish(flight);
  return {};
}

void LocalExecutor::resume() {
  SAPWOOD_CHECK(awaiting_masks_ != nullptr);
  finish(*std::exchange(awaiting_masks_, nullptr));
}

StepResult LocalExecutor::collect() {
  SAPWOOD_CHECK(collected_ < launched_);
  Flight& flight = flights_[collected_++ % kMaxStepsInFlight];
  SAPWOOD_CHECK(&flight != awaiting_masks_);
  flight.fence->wait();
  StepResult result = flight.packed.unpack(flight.download.arena());
  if (speculator_) {
    speculator_->learn(result);
  }
  return result;
}

// Returns the upload as it will lie on the device.
Upload LocalExecutor::send(Flight& flight, const StepPlan& plan,
                           std::span<const PageBinding> bindings, const Pace& pace,
                           const RoundShape& round) {
  flight.packed.pack(plan, bindings, flight.upload.arena(), pace, round);
  const Upload upload(upload_.arena(), flight.packed.sizes());
  backend_->upload(flight.upload.buffer.get(), upload_.buffer.get(), upload.bytes);
  return upload;
}

// Waits, so that the flight's staging memory is free again.
void LocalExecutor::bind_ahead(Flight& flight, std::span<const PageBinding> bindings) {
  const Upload upload = send(flight, StepPlan(), bindings);
  runner_->bind_pages(flight.packed.sizes(), upload);
  flight.fence->place();
  flight.fence->wait();
}

void LocalExecutor::run(const Flight& flight, const Upload& upload) {
  const StepSizes& sizes = flight.packed.sizes();
  const Download download(download_.arena(), sizes);
  if (sizes.round.depth > 0) {
    speculator_->run(flight.packed, upload, download);
  } else if (flight.packed.fits_graph() && (!images_ || images_->fits_graph())) {
    runner_->replay(sizes, upload, download);
  } else {
    runner_->run(sizes, upload, download);
  }
}

void LocalExecutor::finish(Flight& flight) {
  const StepSizes& sizes = flight.packed.sizes();
  const Download download(download_.arena(), sizes);
  const Upload upload(upload_.arena(), sizes);
  if (speculator_) {
    speculator_->finish(flight.packed, upload, download);
  } else {
    runner_->finish(sizes, upload, download, *adjuster_);
  }
  copy_pages(flight.snapshots);
  if (download.bytes > 0) {
    backend_->download(download_.buffer.get(), flight.download.buffer.get(), download.bytes);
  }
  flight.fence->place();
}

void LocalExecutor::check(const PageBinding& binding) const {
  SAPWOOD_CHECK(binding.group >= 0 && binding.group < pools_.size());
  SAPWOOD_CHECK(binding.slot.valid() && binding.slot.value < limits().slots);
  SAPWOOD_CHECK(binding.index >= 0 &&
                int64_t{binding.index} * layout().page_tokens < limits().context_tokens);
  SAPWOOD_CHECK(binding.page.valid() && binding.page.value < pools_[binding.group].pages());
}

void LocalExecutor::copy_pages(const std::vector<PageCopy>& copies) const {
  for (const PageCopy& copy : copies) {
    SAPWOOD_CHECK(copy.group >= 0 && copy.group < pools_.size());
    pools_[copy.group].copy_page(copy.source, copy.target);
  }
}

}  // namespace

std::unique_ptr<Executor> Executor::load(std::unique_ptr<Backend> backend,
                                         const Checkpoint& checkpoint, const ModelFactory& build,
                                         const ExecutorOptions& options) {
  auto executor = std::make_unique<LocalExecutor>(std::move(backend), checkpoint, build, options);
  executor->start(options);
  return executor;
}

std::unique_ptr<Executor> Executor::load_without_cache(std::unique_ptr<Backend> backend,
                                                       const Checkpoint& checkpoint,
                                                       const ModelFactory& build,
                                                       const ExecutorOptions& options) {
  return std::make_unique<LocalExecutor>(std::move(backend), checkpoint, build, options);
}

Footprint Executor::plan(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                         const ModelFactory& build, const ExecutorOptions& options) {
  SAPWOOD_CHECK(options.backend.only_plans());
  return LocalExecutor(std::move(backend), checkpoint, build, options).plan(options);
}

}  // namespace sapwood
