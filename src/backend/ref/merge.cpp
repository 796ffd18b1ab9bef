// Merges the attention of stripes on the host. It reads each partial once, which costs little
// beside the attention that made it.
#include <algorithm>
#include <cmath>

#include "backend/ref/host_backend.h"

namespace sapwood::ref {
namespace {

class Merge final : public MergeOp {
 public:
  std::string kernels() const override { return "scalar"; }

  void run(const DealArguments& arguments) const override {
    deal(arguments.partials, arguments.first_rank, arguments.dealt_partials);
    deal(arguments.log_totals, arguments.first_rank, arguments.dealt_log_totals);
  }

  void run(Tensor partials, Tensor log_totals, Tensor output) const override {
    const int size = output.columns / log_totals.columns;
    for (int head = 0; head < log_totals.columns; ++head) {
      for (int token = 0; token < output.rows; ++token) {
        merge(partials.column_range(head * size, size), log_totals.column_range(head, 1), token,
              output.column_range(head * size, size));
      }
    }
  }

 private:
  static void deal(Tensor whole, int first_rank, Tensor dealt) {
    for (int row = 0; row < dealt.rows; ++row) {
      const int column = (first_rank + row / whole.rows) * dealt.columns % whole.columns;
      std::copy_n(whole.row<float>(row % whole.rows) + column, dealt.columns,
                  dealt.row<float>(row));
    }
  }

  // The tensors have one head.
  static void merge(Tensor partials, Tensor log_totals, int token, Tensor output) {
    float top = -INFINITY;
    for (int row = token; row < partials.rows; row += output.rows) {
      top = std::max(top, *log_totals.row<float>(row));
    }
    const auto weight_of = [&](int row) { return std::exp(*log_totals.row<float>(row) - top); };
    float total = 0;
    for (int row = token; row < partials.rows; row += output.rows) {
      total += weight_of(row);
    }
    auto* sums = output.row<float>(token);
    std::fill_n(sums, output.columns, 0);
    for (int row = token; row < partials.rows; row += output.rows) {
      if (const float share = weight_of(row) / total; share != 0) {
        std::transform(sums, sums + output.columns, partials.row<float>(row), sums,
                       [share](float sum, float value) { return sum + share * value; });
      }
    }
  }
};

}  // namespace

std::unique_ptr<MergeOp> HostBackend::bind_merge() {
  return std::make_unique<Merge>();
}

}  // namespace sapwood::ref
