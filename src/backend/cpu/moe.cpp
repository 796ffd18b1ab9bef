// Pairs of a token and one of its experts are sorted by expert into runs. The panels of all runs
// are the tasks of one loop, so all threads stay busy however the tokens fall, and each weight in
// use is read once.
#include "backend/cpu/moe.h"

#include <array>
#include <functional>
#include <span>
#include <utility>

#include "backend/cpu/packed_matrix.h"
#include "backend/ref/moe.h"
#include "base/strings.h"
#include "ops/expert_formats.h"

namespace sapwood::cpu {
namespace {

// What a scalar exponential costs, in values that a vector loop handles in the same time.
constexpr int kExponentialCost = 16;

class Activate final : public ActivationOp {
 public:
  Activate(Workers& workers, const Activation& activation)
      : workers_(workers), activation_(activation) {}

  std::string kernels() const override { return "scalar"; }

  void run(Tensor input, Tensor output) const override {
    workers_.for_each_row(input.rows, input.columns, [&](int row) {
      ref::activate_row(activation_, input.row<float>(row), output.columns, output.row<float>(row));
    });
  }

 private:
  Workers& workers_;
  Activation activation_;
};

class Route final : public RouteOp {
 public:
  Route(Workers& workers, const RouteSpec& spec) : workers_(workers), spec_(spec) {}

  std::string kernels() const override { return "scalar"; }

  void run(Tensor logits, Routing routing) const override {
    workers_.for_each_row(logits.rows, kExponentialCost * spec_.experts,
                          [&](int token) { ref::route_token(spec_, logits, token, routing); });
  }

 private:
  Workers& workers_;
  RouteSpec spec_;
};

// Sorted rows of one expert that a task can hold. They are padded to whole tiles.
struct Run {
  int expert;
  int first_row;
  int rows;
};

// Where a pair went.
struct Place {
  int run;  // or kNoExpert
  int row;  // within the run
};

// One product, for all experts.
struct Stage {
  const PackedMatrix& matrix(int expert) const {
    return static_cast<const PackedMatrix&>(*matrices[expert]);
  }
  int tile_rows() const { return matrix(0).tiling().tile_rows; }
  int64_t row_words() const { return int64_t{matrix(0).blocks()} * matrix(0).tiling().input_words; }
  int row_results() const { return count * matrix(0).outputs(); }
  int padded_rows(int rows) const {
    return round_up(rows, matrix(0).packed_rows(nullptr, rows).tile_rows);
  }

  std::vector<std::shared_ptr<const Matrix>> matrices;
  const float* bias = nullptr;
  int index = 0;  // among the products whose outputs lie side by side
  int count = 1;
};

class Experts final : public OpenExpertsOp {
 public:
  Experts(Backend& backend, Workers& workers, const ExpertsSpec& spec, bool is_open)
      : workers_(workers),
        activation_(spec.activation),
        ups_(has_separate_gates(spec) ? 2 : 1),
        fused_(!is_open && ups_.size() == 1 && spec.activation == Activation{} &&
               spec.projection_bias == nullptr),
        inner_width_(spec.inner_width()),
        slots_(spec.slots),
        held_(spec.held()),
        down_{.bias = spec.down_bias} {
    // Experts of a stage lie one after another, in the order in which threads stream them.
    const auto count = static_cast<int>(ups_.size());
    for (int index = 0; index < count; ++index) {
      ups_[index] = {.bias = spec.projection_bias, .index = index, .count = count};
      for (const ExpertWeights& expert : spec.experts) {
        ups_[index].matrices.push_back(backend.load_matrix(
            {first_products(expert, count > 1)[index], fused_ ? Gate::kSilu : Gate::kNone}));
      }
    }
    for (const ExpertWeights& expert : spec.experts) {
      down_.matrices.push_back(backend.load_matrix({{expert.down}}));
    }
    lay_out_scratch(std::min(spec.max_tokens, kPassTokens) * slots_);
  }

  std::string kernels() const override {
    return sapwood::format("{}, sorted by expert", ups_[0].matrix(0).kernels());
  }

  void run_open(const ExpertsArguments& arguments, const ExpertOpening& opening) const override {
    const auto& [input, norm, routing, output, accumulate] = arguments;
    const int pass_tokens = ceil_div(input.rows, std::max(ceil_div(input.rows, kPassTokens), 1));
    for (int first = 0; first < input.rows; first += pass_tokens) {
      const int tokens = std::min(pass_tokens, input.rows - first);
      const auto own = [&](Tensor rows) { return opening ? rows.row_range(first, tokens) : rows; };
      run_pass({input.row_range(first, tokens), norm, routing.from(first, slots_),
                output.row_range(first, tokens), accumulate},
               {own(opening.terms), own(opening.inner)});
    }
  }

 private:
  static constexpr int kPassTokens = 1024;  // sorted at a time, which bounds the scratch memory
  static constexpr int kMaxExperts = RouteSpec::kMaxExperts + RouteSpec::kMaxSlots;

  int experts() const { return held_.count; }
  // The largest value that any stage has.
  template <class Measure>
  auto largest(Measure measure) const {
    return std::max({measure(ups_.front()), measure(ups_.back()), measure(down_)});
  }
  int tile_rows() const { return largest(std::mem_fn(&Stage::tile_rows)); }
  int max_run_rows() const { return ProductTask::kMaxRows / tile_rows() * tile_rows(); }

  // All stages use the same packed inputs and the same results, one after the other.
  void lay_out_scratch(int pairs) {
    SAPWOOD_CHECK(experts() <= kMaxExperts);
    const int runs = std::min(pairs, experts()) + pairs / max_run_rows();
    const int64_t rows = pairs + runs * tile_rows();
    const int columns = largest(std::mem_fn(&Stage::row_results));
    int64_t end = 0;
    const auto take = [&](int64_t bytes) {
      return std::exchange(end, end + round_up(bytes, kLineBytes));
    };
    runs_offset_ = take(runs * sizeof(Run));
    places_offset_ = take(pairs * sizeof(Place));
    inputs_offset_ = take(rows * largest(std::mem_fn(&Stage::row_words)) * sizeof(Word));
    results_offset_ = take(rows * columns * sizeof(float));
    max_pairs_ = pairs;
    workers_.shared.reserve(end);
    workers_.own.reserve(ProductTask::kScratchBytes);
  }

  template <class T>
  T* scratch(int64_t offset) const {
    return reinterpret_cast<T*>(workers_.shared.memory.get() + offset);
  }

  PackedRows inputs_of(const Stage& stage, const Run& run) const {
    return stage.matrix(0).packed_rows(
        scratch<Word>(inputs_offset_) + run.first_row * stage.row_words(), run.rows);
  }

  void pack(const Stage& stage, const Run& run, int row, const Norm& norm,
            const float* input) const {
    stage.matrix(run.expert).pack_input(norm, input, inputs_of(stage, run), row);
  }

  Tensor results_of(const Stage& stage, const Run& run) const {
    const int columns = stage.row_results();
    return Tensor::dense(scratch<float>(results_offset_) + int64_t{run.first_row} * columns,
                         DType::kF32, run.rows, columns);
  }

  std::span<const Run> sort(std::span<const int32_t> chosen, Place* places) const {
    const int run_rows = max_run_rows();
    std::array<int, kMaxExperts> counts{};
    for (size_t pair = 0; pair < chosen.size(); ++pair) {
      const int expert = held_.find(chosen[pair]);
      if (expert == kNoExpert) {
        places[pair] = {kNoExpert, 0};
        continue;
      }
      const int rank = counts[expert]++;
      places[pair] = {rank / run_rows, rank % run_rows};
    }
    auto* runs = scratch<Run>(runs_offset_);
    std::array<int, kMaxExperts> first_runs{};
    int count = 0;
    for (int expert = 0, row = 0; expert < experts(); ++expert) {
      first_runs[expert] = count;
      for (int left = counts[expert]; left > 0; left -= run_rows) {
        const int rows = std::min(left, run_rows);
        runs[count++] = {expert, row, rows};
        row += largest([&](const Stage& stage) { return stage.padded_rows(rows); });
      }
    }
    for (size_t pair = 0; pair < chosen.size(); ++pair) {
      if (places[pair].run != kNoExpert) {
        places[pair].run += first_runs[held_.find(chosen[pair])];
      }
    }
    return {runs, runs + count};
  }

  void multiply(const Stage& stage, std::span<const Run> runs, int pairs) const {
    const PackedMatrix& shape = stage.matrix(0);
    // Long runs take several panels at a time, since their input does not stay in the cache.
    const int task_panels =
        pairs > ProductTask::kCachedRows * runs.size() ? ProductTask::kMaxPanels : 1;
    const int run_tasks = ceil_div(shape.panels(), task_panels);
    const int width = panel_outputs(shape.gate());
    workers_.pool.run(static_cast<int>(runs.size()) * run_tasks, [&](int index, int thread) {
      const Run& run = runs[index / run_tasks];
      const int panel = index % run_tasks * task_panels;
      const int column = panel * width;
      const int columns = std::min(task_panels * width, shape.outputs() - column);
      const int64_t first_bias = int64_t{run.expert} * shape.outputs() + column;
      const PackedMatrix& matrix = stage.matrix(run.expert);
      const Tensor results =
          results_of(stage, run).column_range(stage.index * shape.outputs() + column, columns);
      ProductTask task = matrix.task(inputs_of(stage, run), panel, results);
      task.bias = stage.bias != nullptr ? stage.bias + first_bias : nullptr;
      matrix.multiply(task, workers_.scratch_of(thread));
    });
  }

  void run_pass(const ExpertsArguments& arguments, const ExpertOpening& opening) const {
    const Tensor& input = arguments.input;
    const int pairs = input.rows * slots_;
    SAPWOOD_CHECK(pairs <= max_pairs_ && input.columns == ups_[0].matrix(0).inputs());
    auto* places = scratch<Place>(places_offset_);
    const std::span<const Run> runs = sort(std::span(arguments.routing.experts, pairs), places);

    for (const Stage& up : ups_) {
      workers_.for_each_row(pairs, input.columns, [&](int pair) {
        if (const auto [run, row] = places[pair]; run != kNoExpert) {
          pack(up, runs[run], row, arguments.norm, input.row<float>(pair / slots_));
        }
      });
      multiply(up, runs, pairs);
    }
    workers_.for_each_row(pairs, inner_width_ * (fused_ ? 1 : kExponentialCost), [&](int pair) {
      const auto [run, row] = places[pair];
      if (run == kNoExpert) {
        return;
      }
      auto* inner = results_of(ups_[0], runs[run]).row<float>(row);
      if (!fused_) {
        ref::activate_pair(activation_, opening, slots_, pair, inner, inner_width_);
      }
      pack(down_, runs[run], row, {}, inner);
    });
    multiply(down_, runs, pairs);
    workers_.for_each_row(input.rows, slots_ * input.columns,
                          [&](int token) { combine(arguments, runs, places, token); });
  }

  void combine(const ExpertsArguments& arguments, std::span<const Run> runs, const Place* places,
               int token) const {
    const int width = arguments.output.columns;
    auto* output = arguments.output.row<float>(token);
    if (!arguments.accumulate) {
      std::fill_n(output, width, 0);
    }
    for (int pair = token * slots_; pair < (token + 1) * slots_; ++pair) {
      if (places[pair].run == kNoExpert) {
        continue;
      }
      const float weight = arguments.routing.weights[pair];
      const float* result = results_of(down_, runs[places[pair].run]).row<float>(places[pair].row);
      for (int column = 0; column < width; ++column) {
        output[column] += weight * result[column];
      }
    }
  }

  Workers& workers_;
  Activation activation_;
  std::vector<Stage> ups_;  // one, or the gates and then the ups
  bool fused_;              // the product applies the activation
  int inner_width_;
  int slots_;
  HeldExperts held_;
  Stage down_;

  int max_pairs_ = 0;
  int64_t runs_offset_ = 0;  // all in the shared scratch memory
  int64_t places_offset_ = 0;
  int64_t inputs_offset_ = 0;
  int64_t results_offset_ = 0;
};

}  // namespace

std::unique_ptr<ActivationOp> make_activation(Workers& workers, const Activation& activation) {
  return std::make_unique<Activate>(workers, activation);
}

std::unique_ptr<RouteOp> make_route(Workers& workers, const RouteSpec& spec) {
  return std::make_unique<Route>(workers, spec);
}

std::unique_ptr<OpenExpertsOp> make_experts(Backend& backend, Workers& workers,
                                            const ExpertsSpec& spec, bool is_open) {
  return std::make_unique<Experts>(backend, workers, spec, is_open);
}

}  // namespace sapwood::cpu
