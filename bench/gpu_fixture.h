// What the benchmarks of GPU ops share: a back end with its memory, and a batch of equal rows.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "backend/cuda/backend.h"
#include "base/error.h"
#include "ops/workbench.h"

namespace sapwood {

inline constexpr int kPageTokens = 16;

// So many rows, each feeding `row_tokens` after `cached` positions.
struct BatchSize {
  int rows, row_tokens, cached;

  int tokens() const { return rows * row_tokens; }
  int row_pages() const { return ceil_div(cached + row_tokens, kPageTokens); }
};

class GpuFixture : public Workbench {
 public:
  GpuFixture(BatchSize size, const BackendOptions& options)
      : Workbench(cuda::make_backend(fitted(options, size))), size_(size) {}

  // Fills the rest of `bytes` with copies of their start. Zeros would let the GPU run faster than
  // real values do.
  void repeat(std::byte* data, int64_t filled, int64_t bytes) const {
    for (; filled < bytes; filled *= 2) {
      (*this)->copy(data, data + filled, std::min(filled, bytes - filled));
    }
  }

  // Every row samples, and pages are shuffled. The tokens are zeros, and the step has yet to begin.
  // All rows begin with the same `shared_tokens`.
  Batch make_batch(int shared_tokens = 0) {
    std::vector<BatchRow> rows(size_.rows);
    for (int row = 0; row < size_.rows; ++row) {
      rows[row] = {row, row * size_.row_tokens, size_.row_tokens, size_.cached};
    }
    std::vector<int32_t> pages(size_.rows * size_.row_pages());
    for (size_t index = 0; index < pages.size(); ++index) {
      pages[index] = static_cast<int32_t>(index);
      std::swap(pages[index], pages[random_bits(1, index) % (index + 1)]);
    }
    for (int row = 1; row < size_.rows; ++row) {
      std::copy_n(pages.begin(), std::min(shared_tokens, size_.cached) / kPageTokens,
                  pages.begin() + row * size_.row_pages());
    }
    const auto integers = [&] { return allocate<int32_t>(size_.tokens()); };
    return {
        .shape = {size_.rows, size_.tokens(), size_.row_tokens == 1 ? size_.rows : 0,
                  size_.row_tokens, size_.rows},
        .state = {integers(), integers(), upload(pages), size_.rows, size_.row_pages()},
        .rows = upload(rows),
        .sampled = allocate<SampledRow>(size_.rows),
        .fed_tokens = integers(),
        .binding_count = integers(),
        .tokens = integers(),
        .positions = integers(),
        .token_slots = integers(),
        .row_lengths = integers(),
        .sampled_tokens = integers(),
    };
  }

 private:
  static BackendOptions fitted(BackendOptions options, BatchSize size) {
    options.page_tokens = kPageTokens;
    options.max_rows = size.rows;
    options.max_tokens = size.tokens();
    options.context_tokens = size.cached + size.row_tokens;
    return options;
  }

  BatchSize size_;
};

inline std::vector<int> parse_numbers(const char* text, size_t count) {
  std::vector<int> numbers;
  for (char* end = nullptr; end == nullptr || *end == ','; text = end + 1) {
    numbers.push_back(static_cast<int>(std::strtol(text, &end, 10)));
  }
  if (numbers.size() != count || std::ranges::min(numbers) < 0) {
    throw StartupError("expected {} numbers with commas between them", count);
  }
  return numbers;
}

}  // namespace sapwood
