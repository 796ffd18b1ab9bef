// The indexer, in passes over a few tokens. A token's queries become the panels of a product whose
// rows are keys, and a task takes one run of keys through all tokens of the pass.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

#include "backend/cpu/latent.h"
#include "backend/cpu/small_product.h"
#include "backend/ref/latent.h"
#include "base/strings.h"

namespace sapwood::cpu {
namespace {

constexpr int kPassTokens = 32;
constexpr int kRunKeys = SmallProduct::kMaxRows;

// In eight independent sums, which the compiler may then keep in vectors.
float weighted_positive_sum(const float* values, const float* weights, int count) {
  std::array<float, 8> sums = {};
  int index = 0;
  for (; index + 8 <= count; index += 8) {
    for (int lane = 0; lane < 8; ++lane) {
      sums[lane] += weights[index + lane] * std::max(0.0F, values[index + lane]);
    }
  }
  float sum = std::accumulate(sums.begin(), sums.end(), 0.0F);
  for (; index < count; ++index) {
    sum += weights[index] * std::max(0.0F, values[index]);
  }
  return sum;
}

class Indexer final : public IndexerOp {
 public:
  Indexer(Workers& workers, const IndexerSpec& spec, const BackendOptions& options)
      : workers_(workers),
        spec_(spec),
        dtype_(options.dtype),
        most_pools_(ceil_div(options.context_tokens, spec.sparsity.pool_tokens)),
        cache_(spec, options),
        product_(workers, spec.head_size,
                 sizeof(float) * std::max({kRunKeys * spec.heads, spec.head_size, most_pools_})) {
    workers.shared.reserve(kPassTokens * sizeof(Word) * (query_words() + most_pools_));
  }

  std::string kernels() const override {
    return sapwood::format("{}, selection by partition", workers_.kernels.name);
  }
  std::vector<Plane> planes() const override { return cache_.planes(); }

  void run(const IndexerArguments& arguments) const override {
    const int tokens = arguments.batch.shape.tokens;
    const int columns = arguments.queries.columns;
    workers_.for_each_row(tokens, columns, [&](int token) { cache_.add(arguments, token); });
    if (spec_.pools()) {
      workers_.for_each_row(tokens, columns,
                            [&](int token) { cache_.finish_pool(arguments, token); });
    }
    for (int first = 0; first < tokens; first += kPassTokens) {
      run_pass(arguments, first, std::min(kPassTokens, tokens - first));
    }
  }

  void run(const IndexPoolArguments& arguments) const override { cache_.finish_pools(arguments); }

 private:
  int64_t panel_words() const { return dense_panel_words(spec_.head_size, dtype_); }
  int64_t query_words() const { return ceil_div(spec_.heads, kPanelColumns) * panel_words(); }

  // The shared scratch holds the panels of the pass's tokens, then their scores.
  Word* panels_of(int index) const {
    return reinterpret_cast<Word*>(workers_.shared.memory.get()) + index * query_words();
  }
  float* scores_of(int index) const {
    return reinterpret_cast<float*>(panels_of(kPassTokens)) + int64_t{index} * most_pools_;
  }

  void run_pass(const IndexerArguments& arguments, int first, int count) const {
    int pools = 0;
    for (int index = 0; index < count; ++index) {
      pools = std::max(pools, cache_.scored_pools(arguments.batch, first + index));
    }
    if (pools > 0) {
      workers_.pool.run(count, [&](int index, int /*thread*/) {
        pack_queries(arguments.queries.row<float>(first + index), panels_of(index));
      });
      workers_.pool.run(ceil_div(pools, kRunKeys), [&](int run, int thread) {
        score_run(arguments, first, count, run * kRunKeys, thread);
      });
    }
    workers_.pool.run(count, [&](int index, int thread) {
      cache_.select(arguments, first + index, scores_of(index),
                    reinterpret_cast<float*>(product_.spare(thread)));
    });
  }

  void pack_queries(const float* queries, Word* panels) const {
    std::fill_n(panels, query_words(), 0);
    for (int head = 0; head < spec_.heads; ++head) {
      Word* column = panels + head / kPanelColumns * panel_words() + head % kPanelColumns;
      for (int index = 0; index < spec_.head_size; ++index) {
        const float value = queries[head * spec_.head_size + index];
        if (dtype_ == DType::kF32) {
          column[index * kPanelColumns] = std::bit_cast<Word>(value);
        } else {
          column[pair_word(index) * kPanelColumns] |= Word{float_to_bf16(value)}
                                                      << pair_shift(index);
        }
      }
    }
  }

  void score_run(const IndexerArguments& arguments, int first_token, int tokens, int first_pool,
                 int thread) const {
    const Batch& batch = arguments.batch;
    auto* spare = reinterpret_cast<float*>(product_.spare(thread));
    int packed_keys = 0;  // the tokens of one row share them, as far as their paths agree
    for (int index = 0; index < tokens; ++index) {
      const int token = first_token + index;
      if (index > 0 && batch.token_slots[token] != batch.token_slots[token - 1]) {
        packed_keys = 0;
      }
      const int keys = std::min(kRunKeys, cache_.scored_pools(batch, token) - first_pool);
      if (keys <= 0) {
        continue;
      }
      const int unmoved_keys =
          TreeMask::of(batch, token).unmoved() / spec_.sparsity.pool_tokens - first_pool;
      const int shared_keys = std::max(unmoved_keys, 0);
      for (packed_keys = std::min(packed_keys, shared_keys); packed_keys < keys; ++packed_keys) {
        cache_.read_key(arguments, token, first_pool + packed_keys,
                        std::span(spare, spec_.head_size));
        product_.pack(thread, packed_keys, spare);
      }
      packed_keys = std::min(packed_keys, shared_keys);
      const Tensor products = Tensor::dense(spare, DType::kF32, keys, spec_.heads);
      product_.multiply(thread, panels_of(index), panel_words(), products);
      for (int key = 0; key < keys; ++key) {
        scores_of(index)[first_pool + key] = weighted_positive_sum(
            products.row<float>(key), arguments.weights.row<float>(token), spec_.heads);
      }
    }
  }

  Workers& workers_;
  IndexerSpec spec_;
  DType dtype_;
  int most_pools_;
  ref::IndexCache cache_;
  SmallProduct product_;
};

}  // namespace

std::unique_ptr<IndexerOp> make_indexer(Workers& workers, const IndexerSpec& spec,
                                        const BackendOptions& options) {
  return std::make_unique<Indexer>(workers, spec, options);
}

}  // namespace sapwood::cpu
