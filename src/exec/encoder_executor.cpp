// A step is an ordinary batch in which row i has slot i and starts at position 0. A decoder's
// layers claim cache as usual, and get pages that the next step takes back.
#include "exec/encoder_executor.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/log.h"
#include "exec/memory_plan.h"
#include "exec/pool.h"

namespace sapwood {
namespace {

struct Sizes {
  int rows = 0;
  int tokens = 0;
  int bindings = 0;
};

// What is uploaded for a step, as it lies in some memory.
struct Message {
  Message(Arena arena, const Sizes& sizes)
      : rows(arena.allocate<BatchRow>(sizes.rows)),
        starts(arena.allocate<int32_t>(sizes.rows + 1)),
        tokens(arena.allocate<TokenId>(sizes.tokens)),
        positions(arena.allocate<int32_t>(sizes.tokens)),
        types(arena.allocate<int32_t>(sizes.tokens)),
        binding_count(arena.allocate<int32_t>(1)),
        bindings(arena.allocate<PageBinding>(sizes.bindings)),
        bytes(arena.used_bytes()) {}

  BatchRow* rows;
  int32_t* starts;
  TokenId* tokens;
  int32_t* positions;
  int32_t* types;
  int32_t* binding_count;
  PageBinding* bindings;
  int64_t bytes;
};

// The host's side of a step in flight.
struct Flight {
  Allocation upload;
  Buffer download;
  std::unique_ptr<Fence> fence;
  int rows = 0;
};

class LocalEncoderExecutor final : public EncoderExecutor {
 public:
  LocalEncoderExecutor(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                       const EncoderFactory& build, std::vector<Pooling> poolings,
                       const ExecutorOptions& options)
      : backend_(std::move(backend)),
        limits_(options.backend),
        poolings_(std::move(poolings)),
        assembly_{.layout = {limits_.page_tokens}, .mesh = options.mesh, .comm = options.comm},
        encoder_(build(Builder(*backend_, checkpoint,
                               {limits_.max_tokens, 1, limits_.context_tokens}, assembly_))),
        step_ops_(backend_->bind_step_ops({1, 1})),
        encoder_ops_(backend_->bind_encoder_ops({})),
        resources_{assembly_, *step_ops_, backend_->activation_dtype()} {
    backend_->finish_loading();
    memory_.emplace(*backend_, options);
    allocate_steps(*memory_);
    allocate_cache(*memory_);
  }

  const MemoryPlan& memory() const { return *memory_; }
  const Backend& backend() const override { return *backend_; }

  void launch(std::span<const EncoderRow> rows) override {
    SAPWOOD_CHECK(launched_ - collected_ < kMaxStepsInFlight);
    Flight& flight = flights_[launched_++ % kMaxStepsInFlight];
    const BatchShape shape = shape_of(rows);
    const std::vector<PageBinding> bindings = bind_pages(rows);
    const Sizes sizes{shape.rows, shape.tokens, static_cast<int>(bindings.size())};
    pack(rows, bindings, Message(flight.upload.arena(), sizes));
    const Message message(upload_.arena(), sizes);
    backend_->upload(flight.upload.buffer.get(), upload_.buffer.get(), message.bytes);

    Arena arena = activations_.arena();
    const Tensor pooled = forward(shape, message, arena);
    backend_->download(pooled.data, flight.download.get(), pooled_bytes(pooled.rows));
    flight.rows = shape.rows;
    flight.fence->place();
  }

  std::vector<std::vector<float>> collect() override {
    SAPWOOD_CHECK(collected_ < launched_);
    const Flight& flight = flights_[collected_++ % kMaxStepsInFlight];
    flight.fence->wait();
    std::vector<std::vector<float>> vectors(flight.rows);
    const auto* values = reinterpret_cast<const float*>(flight.download.get());
    for (std::vector<float>& vector : vectors) {
      vector.assign(values, values + pooled_width_);
      values += pooled_width_;
    }
    return vectors;
  }

 private:
  const std::vector<CacheGroup>& groups() const { return assembly_.layout.groups; }
  int table_pages() const { return ceil_div(limits_.context_tokens, limits_.page_tokens); }
  int64_t pooled_bytes(int64_t rows) const { return rows * pooled_width_ * int64_t{sizeof(float)}; }

  // At most, for `rows` texts of so many tokens in all.
  int pages_for(const CacheGroup& group, int rows, int tokens) const {
    const bool is_state = group.retention.kind == Retention::Kind::kSnapshot;
    return is_state ? rows : (tokens - rows) / limits_.page_tokens + rows;
  }

  void allocate_steps(MemoryPlan& memory) {
    Sizes largest{limits_.max_rows, limits_.max_tokens};
    for (const CacheGroup& group : groups()) {
      largest.bindings += pages_for(group, largest.rows, largest.tokens);
    }
    const Message message(Arena(), largest);
    Arena dry_run;
    const BatchShape shape{
        .rows = largest.rows, .tokens = largest.tokens, .longest_row = largest.tokens};
    pooled_width_ = forward(shape, message, dry_run).columns;
    activations_ = memory.allocate("activations", dry_run.peak_bytes());
    upload_ = memory.allocate("upload", message.bytes);
    for (Flight& flight : flights_) {
      flight = {{backend_->allocate_staging(message.bytes), message.bytes},
                backend_->allocate_staging(pooled_bytes(largest.rows)),
                backend_->make_fence()};
    }
  }

  void allocate_cache(MemoryPlan& memory) {
    if (groups().empty()) {
      return;
    }
    const int64_t entries = std::ssize(groups()) * limits_.max_rows * table_pages();
    page_tables_ = memory.allocate("page tables", entries * int64_t{sizeof(int32_t)});
    pools_.reserve(groups().size());
    for (const CacheGroup& group : groups()) {
      const int pages = pages_for(group, limits_.max_rows, limits_.max_tokens);
      // Given back at once: a pool takes its own memory, but the plan must count it or refuse.
      memory.allocate("cache", Pool::bytes(group, pages));
      pools_.emplace_back(*backend_, group, pages);
    }
    for (const Assembly::Claim& claim : assembly_.claims) {
      resources_.planes.push_back(pools_[claim.group].view(claim.plane, claim.layer));
    }
  }

  BatchShape shape_of(std::span<const EncoderRow> rows) const {
    BatchShape shape;
    for (const EncoderRow& row : rows) {
      const int tokens = static_cast<int>(row.tokens.size());
      SAPWOOD_CHECK(tokens > 1 || (tokens == 1 && shape.longest_row <= 1));
      shape.add_row(tokens);
    }
    SAPWOOD_CHECK(shape.rows <= limits_.max_rows && shape.tokens <= limits_.max_tokens);
    SAPWOOD_CHECK(shape.longest_row <= limits_.context_tokens);
    return shape;
  }

  std::vector<PageBinding> bind_pages(std::span<const EncoderRow> rows) const {
    std::vector<PageBinding> bindings;
    for (int group = 0; group < std::ssize(groups()); ++group) {
      int page = 0;
      for (int row = 0; row < std::ssize(rows); ++row) {
        const int pages = pages_for(groups()[group], 1, static_cast<int>(rows[row].tokens.size()));
        for (int index = 0; index < pages; ++index) {
          bindings.push_back({group, SlotId(row), index, PageId(page++)});
        }
      }
    }
    return bindings;
  }

  void pack(std::span<const EncoderRow> rows, std::span<const PageBinding> bindings,
            const Message& message) const {
    message.starts[0] = 0;
    for (int row = 0; row < std::ssize(rows); ++row) {
      const auto& [tokens, types] = rows[row];
      const int first = message.starts[row];
      const int count = static_cast<int>(tokens.size());
      message.rows[row] = {.slot = row, .first_token = first, .token_count = count};
      message.starts[row + 1] = first + count;
      std::ranges::copy(tokens, message.tokens + first);
      encoder_->number(tokens, {message.positions + first, tokens.size()});
      for (int index = 0; index < count; ++index) {
        message.types[first + index] = index < std::ssize(types) && types[index] > 0 ? 1 : 0;
      }
    }
    *message.binding_count = static_cast<int>(bindings.size());
    std::ranges::copy(bindings, message.bindings);
  }

  Batch lay_out_batch(const BatchShape& shape, const Message& message, Arena& arena) const {
    return {.shape = shape,
            .state = {.lengths = arena.allocate<int32_t>(shape.rows),
                      .page_tables = reinterpret_cast<int32_t*>(page_tables_.buffer.get()),
                      .slots = shape.rows,
                      .table_pages = table_pages()},
            .rows = message.rows,
            .fed_tokens = message.tokens,
            .binding_count = message.binding_count,
            .bindings = message.bindings,
            .tokens = arena.allocate<TokenId>(shape.tokens),
            .positions = arena.allocate<int32_t>(shape.tokens),
            .token_slots = arena.allocate<int32_t>(shape.tokens),
            .row_lengths = arena.allocate<int32_t>(shape.rows)};
  }

  Tensor forward(const BatchShape& shape, const Message& message, Arena& arena) const {
    const Batch batch = lay_out_batch(shape, message, arena);
    Step step(resources_, batch, arena);
    const Segments segments{message.starts, shape.rows};
    const Tensor states = encoder_->forward(step, {segments, message.positions, message.types});
    const int width = states.columns;
    const int parts = static_cast<int>(poolings_.size());
    const Tensor pooled = arena.allocate(DType::kF32, shape.rows, parts * width);
    for (int part = 0; part < parts && !arena.only_measures(); ++part) {
      encoder_ops_->run(PoolingArguments{poolings_[part], segments, states,
                                         pooled.column_range(part * width, width)});
    }
    return pooled;
  }

  std::unique_ptr<Backend> backend_;  // first, so that it outlives all that it made
  BackendOptions limits_;
  std::vector<Pooling> poolings_;
  Assembly assembly_;
  std::unique_ptr<Encoder> encoder_;
  std::unique_ptr<StepOps> step_ops_;
  std::unique_ptr<EncoderOps> encoder_ops_;
  StepResources resources_;

  std::optional<MemoryPlan> memory_;
  int pooled_width_ = 0;
  Allocation activations_;
  Allocation upload_;
  Allocation page_tables_;
  std::vector<Pool> pools_;                        // by group
  std::array<Flight, kMaxStepsInFlight> flights_;  // step n uses number n modulo their count
  int64_t launched_ = 0;
  int64_t collected_ = 0;
};

}  // namespace

std::unique_ptr<EncoderExecutor> EncoderExecutor::load(std::unique_ptr<Backend> backend,
                                                       const Checkpoint& checkpoint,
                                                       const EncoderFactory& build,
                                                       const std::vector<Pooling>& poolings,
                                                       const ExecutorOptions& options) {
  auto executor = std::make_unique<LocalEncoderExecutor>(std::move(backend), checkpoint, build,
                                                         poolings, options);
  log_info("memory: {}", executor->memory().summary());
  return executor;
}

Footprint EncoderExecutor::plan(std::unique_ptr<Backend> backend, const Checkpoint& checkpoint,
                                const EncoderFactory& build, const std::vector<Pooling>& poolings,
                                const ExecutorOptions& options) {
  SAPWOOD_CHECK(options.backend.only_plans());
  const LocalEncoderExecutor executor(std::move(backend), checkpoint, build, poolings, options);
  const Backend& counted = executor.backend();
  const CacheLayout none{options.backend.page_tokens};
  return {.device = counted.description(),
          .memory = counted.memory(),
          .weight_bytes = executor.memory().weight_bytes(),
          .uses = executor.memory().uses(),
          .layout = none,
          .missing_bytes = missing_cache_bytes(none, options, counted.memory(), counted.is_host())};
}

}  // namespace sapwood
