// Products, norms and lookups.
#include "backend/cpu/ops.h"
#include "backend/cpu/packed_matrix.h"
#include "base/strings.h"

namespace sapwood::cpu {
namespace {

class Embedding final : public EmbeddingOp {
 public:
  Embedding(Workers& workers, EmbeddingSpec spec) : workers_(workers), spec_(std::move(spec)) {}

  std::string kernels() const override { return "lookup in panels"; }

  void run(const TokenId* tokens, Tensor output) const override {
    const auto& matrix = static_cast<const PackedMatrix&>(*spec_.matrix);
    workers_.for_each_row(output.rows, output.columns, [&](int row) {
      const std::span values(output.row<float>(row), output.columns);
      matrix.read_row(tokens[row], values);
      for (float& value : values) {
        value *= spec_.scale;
      }
    });
  }

 private:
  Workers& workers_;
  EmbeddingSpec spec_;
};

class RmsNorm final : public NormOp {
 public:
  explicit RmsNorm(Workers& workers) : workers_(workers) {}

  std::string kernels() const override { return workers_.kernels.name; }

  void run(const Norm& norm, Tensor input, Tensor output, bool accumulate) const override {
    workers_.for_each_row(input.rows, input.columns, [&](int row) {
      workers_.kernels.normalize(norm, input.row<float>(row), input.columns, output.row<float>(row),
                                 accumulate);
    });
  }

 private:
  Workers& workers_;
};

// The size of the fewest, most even parts of at most `limit` that make up `count`.
int even_part(int count, int limit) {
  return ceil_div(count, ceil_div(count, limit));
}

class Linear final : public LinearOp {
 public:
  Linear(Workers& workers, LinearSpec spec)
      : workers_(workers),
        spec_(std::move(spec)),
        matrix_(static_cast<const PackedMatrix&>(*spec_.matrix)) {
    const int64_t rows = std::min(spec_.max_rows, kPassRows) + matrix_.tiling().tile_rows;
    workers.shared.reserve(rows * matrix_.blocks() * matrix_.tiling().input_words * sizeof(Word));
    workers.own.reserve(ProductTask::kScratchBytes);
  }

  std::string kernels() const override {
    return sapwood::format("{}, {} x {} tiles", matrix_.kernels(), matrix_.tiling().tile_rows,
                           kPanelColumns);
  }

  void run(const LinearArguments& arguments) const override {
    const auto& [input, norm, output, accumulate] = arguments;
    SAPWOOD_CHECK(input.rows <= spec_.max_rows && input.columns == matrix_.inputs());
    SAPWOOD_CHECK(output.rows == input.rows && output.columns == matrix_.outputs());
    for (int first = 0; first < input.rows;) {
      const int rows = even_part(input.rows - first, kPassRows);
      multiply(pack(norm, input.row_range(first, rows)), output.row_range(first, rows), accumulate);
      first += rows;
    }
  }

 private:
  static constexpr int kPassRows = 1024;  // packed at a time, which bounds the scratch memory

  PackedRows pack(const Norm& norm, Tensor input) const {
    const PackedRows packed = matrix_.packed_rows(workers_.shared.memory.get(), input.rows);
    workers_.for_each_row(input.rows, input.columns, [&](int row) {
      matrix_.pack_input(norm, input.row<float>(row), packed, row);
    });
    return packed;
  }

  // A task of several panels reuses an input that is too large to stay in the cache, but each
  // thread needs a few tasks for the work to come out even.
  int panels_per_task(int task_rows, int row_parts) const {
    const int wanted_tasks = 8 * workers_.pool.size();
    return task_rows <= ProductTask::kCachedRows
               ? 1
               : std::clamp(matrix_.panels() * row_parts / wanted_tasks, 1,
                            ProductTask::kMaxPanels);
  }

  void multiply(const PackedRows& input, Tensor output, bool accumulate) const {
    const int tiles = ceil_div(output.rows, input.tile_rows);
    const int task_rows =
        even_part(tiles, ProductTask::kMaxRows / input.tile_rows) * input.tile_rows;
    const int row_parts = ceil_div(output.rows, task_rows);
    const int task_panels = panels_per_task(task_rows, row_parts);
    const int column_parts = ceil_div(matrix_.panels(), task_panels);
    const int width = panel_outputs(matrix_.gate());

    workers_.pool.run(row_parts * column_parts, [&](int index, int thread) {
      const int row = index / column_parts * task_rows;
      const int panel = index % column_parts * task_panels;
      const int column = panel * width;
      const int columns = std::min(task_panels * width, output.columns - column);
      const int rows = std::min(task_rows, output.rows - row);
      ProductTask task =
          matrix_.task({input.row(row), input.tile_rows, input.blocks, input.words}, panel,
                       output.row_range(row, rows).column_range(column, columns));
      task.bias = spec_.bias != nullptr ? spec_.bias + column : nullptr;
      task.accumulate = accumulate;
      matrix_.multiply(task, workers_.scratch_of(thread));
    });
  }

  Workers& workers_;
  LinearSpec spec_;
  const PackedMatrix& matrix_;
};

}  // namespace

std::unique_ptr<EmbeddingOp> make_embedding(Workers& workers, const EmbeddingSpec& spec) {
  return std::make_unique<Embedding>(workers, spec);
}

std::unique_ptr<NormOp> make_norm(Workers& workers) {
  return std::make_unique<RmsNorm>(workers);
}

std::unique_ptr<LinearOp> make_linear(Workers& workers, const LinearSpec& spec) {
  return std::make_unique<Linear>(workers, spec);
}

}  // namespace sapwood::cpu
