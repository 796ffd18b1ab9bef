#include "layers/mixed_formats.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "base/log.h"
#include "format/weight_views.h"

namespace sapwood {
namespace {

constexpr auto kBlockFields = std::span(kFields).subspan<1>();
constexpr int kAlignmentColumns = 8;  // of the first output of a product

// Keeps only the promises of equal rows that both make.
void weaken(WeightFormat& format, const WeightFormat& other) {
  for (const Field field : kBlockFields) {
    Grid& grid = format.grid_of_blocks(field);
    grid.rows = std::gcd(grid.rows, other.grid(field).rows);
  }
}

bool all_agree(std::span<const WeightSource> parts) {
  return std::ranges::all_of(
      parts, [&](const WeightSource& part) { return formats_agree(part, parts.front()); });
}

// Runs of parts whose formats agree. Parts can be told apart only at aligned outputs, which leaves
// nothing but a few odd rows, such as padding, to be dequantized.
std::vector<MatrixSpec> split_by_format(const MatrixSpec& spec) {
  std::vector<MatrixSpec> runs;
  MatrixSpec piece;
  for (const WeightSource& part : spec.parts) {
    piece.parts.push_back(part);
    if (piece.rows() % kAlignmentColumns != 0 && &part != &spec.parts.back()) {
      continue;
    }
    if (!all_agree(piece.parts)) {
      std::ranges::transform(piece.parts, piece.parts.begin(), dequantized);
    }
    if (runs.empty() || !formats_agree(runs.back().parts.front(), piece.parts.front())) {
      runs.emplace_back();
    }
    std::ranges::move(piece.parts, std::back_inserter(runs.back().parts));
    piece.parts.clear();
  }
  return runs;
}

struct SplitMatrix final : Matrix {
  struct Run {
    std::shared_ptr<const Matrix> matrix;
    int outputs = 0;
  };

  std::vector<Run> runs;
};

class SplitLinear final : public LinearOp {
 public:
  SplitLinear(Backend& backend, const SplitMatrix& matrix, LinearSpec spec) {
    for (const SplitMatrix::Run& run : matrix.runs) {
      spec.matrix = run.matrix;
      products_.push_back({backend.bind_linear(spec), run.outputs});
      spec.bias = spec.bias == nullptr ? nullptr : spec.bias + run.outputs;
    }
  }

  std::string kernels() const override {
    std::vector<std::string> names(products_.size());
    std::ranges::transform(products_, names.begin(),
                           [](const Product& product) { return product.op->kernels(); });
    return join(names, " | ");
  }

  void run(const LinearArguments& arguments) const override {
    LinearArguments part = arguments;
    int first = 0;
    for (const auto& [op, outputs] : products_) {
      part.output = arguments.output.column_range(first, outputs);
      op->run(part);
      first += outputs;
    }
  }

 private:
  struct Product {
    std::unique_ptr<LinearOp> op;
    int outputs = 0;
  };

  std::vector<Product> products_;
};

}  // namespace

bool formats_agree(const WeightSource& first, const WeightSource& second, Orders orders) {
  if (!first.quantized || !second.quantized) {
    return first.quantized == second.quantized;
  }
  WeightFormat one = first.quantized->format;
  WeightFormat other = second.quantized->format;
  weaken(one, other);
  weaken(other, one);
  return one == other && (orders == Orders::kMayDiffer ||
                          first.quantized->input_order == second.quantized->input_order);
}

void unify(std::span<WeightSource* const> weights, Orders orders) {
  const WeightSource& first = *weights.front();
  const auto odd = std::ranges::find_if(
      weights, [&](const WeightSource* weight) { return !formats_agree(*weight, first, orders); });
  if (odd != weights.end()) {
    if (static std::atomic_flag warned; !warned.test_and_set()) {
      log_warning(
          "{} and {} must run in one kernel but differ in format, so they are dequantized, "
          "as are others like them",
          first.name, (*odd)->name);
    }
    std::ranges::for_each(weights, [](WeightSource* weight) { weight->quantized = nullptr; });
  }
  if (!first.quantized) {
    return;
  }
  // A static scale of the inputs must cover what each weight was calibrated on.
  QuantizedWeight common = *first.quantized;
  for (const WeightSource* weight : weights) {
    weaken(common.format, weight->quantized->format);
    common.input_scale = std::max(common.input_scale, weight->quantized->input_scale);
  }
  for (WeightSource* weight : weights) {
    common.read = weight->quantized->read;
    common.input_order = weight->quantized->input_order;
    weight->quantized = std::make_shared<const QuantizedWeight>(common);
  }
}

MatrixSpec unified(MatrixSpec spec) {
  std::vector<WeightSource*> parts(spec.parts.size());
  std::iota(parts.begin(), parts.end(), spec.parts.data());
  unify(parts);
  return spec;
}

std::shared_ptr<const Matrix> load_mixed_matrix(Backend& backend, const MatrixSpec& spec) {
  if (spec.gate != Gate::kNone || all_agree(spec.parts)) {
    return backend.load_matrix(unified(spec));
  }
  auto matrix = std::make_shared<SplitMatrix>();
  for (const MatrixSpec& run : split_by_format(spec)) {
    matrix->runs.push_back({backend.load_matrix(unified(run)), run.rows()});
  }
  return matrix;
}

std::unique_ptr<LinearOp> bind_mixed_linear(Backend& backend, const LinearSpec& spec) {
  if (const auto* split = dynamic_cast<const SplitMatrix*>(spec.matrix.get())) {
    return std::make_unique<SplitLinear>(backend, *split, spec);
  }
  return backend.bind_linear(spec);
}

}  // namespace sapwood
