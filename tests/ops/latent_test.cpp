// Latent attention, its products and its indexer, over a hostile cache: pages are shuffled, and all
// that is unwritten or stale holds NaN.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ops/stripes.h"
#include "ops/tree_mask.h"
#include "ops/trees.h"

namespace sapwood {
namespace {

constexpr int kGroup = 1;
constexpr int kLatent = 512;
constexpr int kIndexHead = 128;

struct Sequence {
  int cached = 0;
  int fed = 1;
};

struct LatentCase {
  std::string name;
  int heads = 0;
  std::vector<Sequence> sequences;  // those that feed one token come first
  Sparsity sparsity;
  int page_tokens = 16;
  int rotary_size = 64;
  bool fp8_cache = false;
  bool ties = false;       // all index scores are equal
  int context_tokens = 0;  // at least
  int stripes = 1;
  bool feeds_trees = false;  // kTree, in every row
};

LatentCase striped(int stripes, LatentCase test) {
  test.stripes = stripes;
  return test;
}

LatentCase with_trees(LatentCase test) {
  test.feeds_trees = true;
  for (Sequence& sequence : test.sequences) {
    sequence.fed = static_cast<int>(kTree.size());
  }
  return test;
}

// A case on a device: one step caches the prefixes, and one feeds the tokens.
class PagedRun {
 public:
  PagedRun(const LatentCase& test, const Target& target)
      : device(target, options_for(test)), test_(test) {
    RotarySpec rotary = {.magnitude = 1.125F};
    for (int pair = 0; pair < 32; ++pair) {
      rotary.frequencies.push_back(std::pow(10000.0F, pair / -32.0F));
    }
    rotary_ = device->bind_rotary(rotary);
    step_ops_ = device->bind_step_ops({.vocabulary = 32, .max_logit_rows = 1});
    for (const auto& [cached, fed] : test.sequences) {
      first_pages_.push_back(first_pages_.back() + ceil_div(cached + fed, test.page_tokens));
    }
    pages_.resize(first_pages_.back());
    std::iota(pages_.begin(), pages_.end(), 1);  // a new page table names page 0 everywhere
    std::ranges::shuffle(pages_, std::mt19937(1));
  }

  PlaneView blank_plane(const Plane& plane) {
    const std::vector<uint8_t> nans((pages_.size() + 1) * plane.page_bytes, 0xff);
    return {reinterpret_cast<std::byte*>(device.put(nans)), plane.page_bytes};
  }

  int32_t cache_row(int slot, int position) const {
    return pages_[first_pages_[slot] + position / test_.page_tokens] * test_.page_tokens +
           position % test_.page_tokens;
  }

  Batch begin(bool prefixes) {
    Step step;
    for (int slot = 0; slot < std::ssize(test_.sequences); ++slot) {
      const auto [cached, fed] = test_.sequences[slot];
      if (!prefixes || cached > 0) {
        step.rows.push_back({slot, 0, prefixes ? cached : fed, prefixes ? 0 : cached});
      }
      for (int page = first_pages_[slot]; page < first_pages_[slot + 1]; ++page) {
        step.bindings.push_back(
            {kGroup, SlotId(slot), page - first_pages_[slot], PageId(pages_[page])});
      }
    }
    if (!batch_) {
      batch_.emplace(device, options_for(test_));
    }
    Batch batch = batch_->upload(step);
    if (test_.feeds_trees && !prefixes) {
      std::vector<uint64_t> skipped;
      for_each_fed([&](int /*slot*/, TreeMask path) { skipped.push_back(path.skipped); });
      batch.skipped = device.put(skipped);
      batch.shape.tentative = true;
    }
    tokens_ = batch.shape.tokens;
    angles = device.blank_tensor(DType::kF32, tokens_, 64);
    step_ops_->begin(batch);
    rotary_->run(batch, angles);
    return batch;
  }

  // Noise for each token of the step.
  Tensor input(DType dtype, int columns, float spread, float mean = 0) {
    const Floats values = noise(++seed_, int64_t{tokens_} * columns, spread, mean);
    return device.put_tensor(values, dtype, columns, 8);
  }

  void copy(Tensor floats, Tensor target) const { step_ops_->gather(floats, nullptr, target); }

  // The same noise once more, since ops may overwrite their inputs.
  void repeat_inputs(int count) { seed_ -= count; }

  // Calls `body(slot, path)` for each fed token.
  template <class Body>
  void for_each_fed(const Body& body) const {
    for (int slot = 0; slot < std::ssize(test_.sequences); ++slot) {
      for (int offset = 0; offset < test_.sequences[slot].fed; ++offset) {
        body(slot, TreeMask{test_.sequences[slot].cached + offset,
                            test_.feeds_trees ? skipped_by(kTree, offset) : 0});
      }
    }
  }

  Device device;
  Tensor angles;

 private:
  static BackendOptions options_for(const LatentCase& test) {
    BackendOptions options = {.page_tokens = test.page_tokens,
                              .max_rows = std::max(static_cast<int>(test.sequences.size()), 32),
                              .context_tokens = test.context_tokens};
    options.cache_code = test.fp8_cache ? CacheCode::kE4M3 : CacheCode::kNone;
    for (const auto& [cached, fed] : test.sequences) {
      options.max_tokens += std::max(cached, fed);
      options.context_tokens = std::max(options.context_tokens, cached + fed + 100);
    }
    return options;
  }

  const LatentCase& test_;
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<StepOps> step_ops_;
  std::optional<DeviceBatch> batch_;
  std::vector<int> first_pages_ = {0};  // by slot
  std::vector<int> pages_;
  int tokens_ = 0;
  uint64_t seed_ = 100;
};

const std::vector<Sequence> kMixed = {{0, 1}, {15, 1},  {64, 1},  {130, 1},
                                      {0, 2}, {29, 19}, {120, 11}};
const std::vector<Sequence> kLong = {{2300, 1}, {2, 1}, {767, 1}, {400, 3}};

std::vector<Sequence> decoding(int count) {
  std::vector<Sequence> sequences(count);
  for (int index = 0; index < count; ++index) {
    sequences[index].cached = 2 + index * 37 % 71;
  }
  return sequences;
}

const std::vector<LatentCase> kAttentionCases = {
    {"heads_4", 4, kMixed},
    {"heads_20", 20, kMixed},
    {"heads_128", 128, {{70, 1}, {62, 3}}},
    {"no_rotation", 8, kMixed, {}, 16, 0},
    {"page_1", 3, kMixed, {}, 1},
    {"page_256", 5, kMixed, {}, 256},
    {"long_heads_4", 4, kLong},
    {"long_heads_24", 24, kLong, {}, 64},
    {"prefill", 3, {{2, 2}, {0, 200}}},
    {"many_rows", 2, decoding(140)},
    {"sparse_heads_8", 8, kMixed, {40}},
    {"sparse_heads_72", 72, {{3, 1}, {500, 1}, {198, 4}}, {200}},
    {"sparse_pools", 16, kLong, {256, 4}, 4, 0},
    {"fp8_heads_4", 4, kMixed, {}, 1, 64, true},
    {"fp8_sparse_heads_24", 24, kLong, {400}, 16, 64, true},
    {"fp8_no_rotation", 8, kMixed, {}, 64, 0, true},
    striped(2, {"stripes_2", 8, kMixed}),
    striped(8, {"stripes_8_heads_24", 24, kMixed, {}, 8}),
    striped(2, {"stripes_fp8", 4, kMixed, {}, 16, 64, true}),
    striped(4, {"stripes_sparse", 8, kMixed, {6}}),
    striped(2, {"stripes_sparse_heads_24", 24, kLong, {700}}),
    with_trees({"trees", 3, {{0}, {60}, {500}}}),
    with_trees({"sparse_trees", 20, {{2}, {37}, {90}, {39}}, {40}}),
    striped(4, with_trees({"striped_trees", 4, {{0}, {252}, {3}}})),
    striped(2, with_trees({"many_striped_trees", 4, {{0}, {125}, {3}, {30}}})),
    striped(2, with_trees({"striped_sparse_trees", 4, {{1}, {90}}, {16, 4}})),
};

// Random positions for each fed token.
Tensor put_selection(PagedRun& run, const Sparsity& sparsity) {
  std::vector<int32_t> rows;
  std::mt19937 random(2);
  run.for_each_fed([&](int slot, TreeMask path) {
    std::vector<int> positions(path.depth() + 1);
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::shuffle(positions, random);
    for (int entry = 0; entry < sparsity.most_attended(); ++entry) {
      rows.push_back(entry < sparsity.attended(path.depth())
                         ? run.cache_row(slot, path.position_of(positions[entry]))
                         : 0);
    }
  });
  const int columns = sparsity.most_attended();
  return Tensor::dense(run.device.put(rows), DType::kI32, rows.size() / columns, columns);
}

Floats run_attention(const LatentCase& test, const Target& target) {
  PagedRun run(test, target);
  LatentAttentionSpec spec{test.heads,
                           kLatent,
                           test.rotary_size,
                           0.07F,
                           {run.device->load_floats(noise(1, kLatent, 0.5F, 1)), 0.01F},
                           test.sparsity};
  std::vector<std::unique_ptr<LatentAttentionOp>> ops;
  for (spec.stripe = {0, test.stripes}; spec.stripe.index < test.stripes; ++spec.stripe.index) {
    ops.push_back(run.device->bind_latent_attention(spec));
  }
  run.device->finish_loading();
  const DType dtype = run.device->activation_dtype();
  std::vector<PlaneView> planes;
  const auto cache = [&](int rank, const Batch& batch, DType row_dtype) {
    const Tensor queries = run.input(dtype, test.heads * 64, 2);
    const Tensor rotary = queries.column_range(0, test.heads * test.rotary_size);
    ops[rank]->run(LatentCacheArguments{batch, kGroup, planes[rank], run.angles,
                                        run.input(row_dtype, spec.row_size(), 2), rotary});
    run.repeat_inputs(rank + 1 < test.stripes ? 2 : 0);
    return rotary;
  };
  const Batch prefixes = run.begin(/*prefixes=*/true);
  for (int rank = 0; rank < test.stripes; ++rank) {
    planes.push_back(run.blank_plane(ops[rank]->plane()));
    cache(rank, prefixes, DType::kF32);
  }

  const Batch batch = run.begin(/*prefixes=*/false);
  std::vector<Tensor> rotaries(test.stripes);
  for (int rank = 0; rank < test.stripes; ++rank) {
    rotaries[rank] = cache(rank, batch, dtype);
  }
  const Tensor queries = run.input(DType::kF32, test.heads * kLatent, 1.5F);
  const Tensor selection = test.sparsity ? put_selection(run, test.sparsity) : Tensor();
  const StripeResults results(run.device, test.stripes, queries.rows, test.heads, kLatent);
  for (int rank = 0; rank < test.stripes; ++rank) {
    run.copy(queries, results.output(rank));
    ops[rank]->run(LatentAttentionArguments{batch, kGroup, planes[rank], selection, rotaries[rank],
                                            results.output(rank), results.log_totals(rank)});
  }
  return results.merged();
}

using LatentAttention = CaseTest<LatentCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(LatentAttention, kAttentionCases);

TEST_P(LatentAttention, MatchesTheReference) {
  EXPECT_TRUE(all_close(run_attention(test_case(), target()),
                        reference_result(on_one_rank<run_attention, LatentCase>), kLatent,
                        target().dtype == DType::kF32 ? 1e-4 : 3e-2));
}

const std::vector<LatentCase> kIndexerCases = {
    {"heads_32", 32, kMixed, {24}},
    {"heads_64", 64, kMixed, {32}, 1},
    {"heads_13", 13, kMixed, {16}, 64, 0},
    {"long_rows", 16, {{8500, 1}, {2, 1}, {767, 3}}, {700}},
    {"pools", 32, kMixed, {16, 4}, 16, 0},
    {"pools_beyond_a_page", 16, kLong, {64, 16}, 4},
    {"ties", 1, {{8500, 1}, {400, 3}}, {8300}, 16, 64, false, true},
    {"fp8", 40, kMixed, {24}, 1, 64, true},
    {"fp8_pools", 16, kLong, {200, 4}, 32, 0, true},
    {"several_passes", 16, {{30, 1}, {8, 70}}, {16}, 256, 64, false, false, 1 << 21},
    with_trees({"trees", 16, {{2}, {3}, {5}, {7}, {60}}, {4}}),
    with_trees({"fp8_trees", 13, {{2}, {3}, {5}, {14}}, {4}, 16, 64, true}),
    with_trees({"pools_of_trees", 16, {{2}, {3}, {4}, {5}, {15}}, {4, 2}, 4}),
    with_trees({"fp8_pools_of_trees", 16, {{5}, {6}, {7}, {14}}, {4, 4}, 16, 0, true}),
};

// The cache rows that each fed token attends to.
using Choices = std::vector<std::vector<int32_t>>;

Choices run_indexer(const LatentCase& test, const Target& target) {
  PagedRun run(test, target);
  const auto load = [&](int seed, int count, float mean) {
    return run.device->load_floats(noise(seed, count, 0.5F, mean));
  };
  IndexerSpec spec{test.heads,
                   kIndexHead,
                   test.rotary_size,
                   test.sparsity,
                   {load(1, kIndexHead, 1), 0.01F},
                   load(2, kIndexHead, 0),
                   load(3, test.sparsity.pool_tokens * kIndexHead, 0)};
  const auto op = run.device->bind_indexer(spec);
  // With one head and room for every position, a prefix is cached without being scored.
  spec.heads = 1;
  spec.sparsity.top_tokens =
      round_up(std::ranges::max(test.sequences, {}, &Sequence::cached).cached, 16);
  const auto filler = run.device->bind_indexer(spec);
  run.device->finish_loading();
  const PlaneView keys = run.blank_plane(op->planes().front());
  const PlaneView members = run.blank_plane(op->planes().back());
  const auto choose = [&](const IndexerOp& indexer, const Batch& batch, int heads, int columns,
                          int stride) {
    const int tokens = batch.shape.tokens;
    const Tensor selection = {run.device.zeros<int32_t>(columns + tokens * stride), DType::kI32,
                              tokens, columns, stride};
    indexer.run({batch, kGroup, keys, members, run.angles, run.input(DType::kF32, kIndexHead, 2, 1),
                 run.input(DType::kF32, kIndexHead, 2),
                 run.input(DType::kF32, heads, test.ties ? 0 : 1),
                 run.input(run.device->activation_dtype(), heads * kIndexHead, 1), selection});
    return selection;
  };
  // Its selections are never read, so they all go to one row.
  choose(*filler, run.begin(/*prefixes=*/true), 1, spec.sparsity.most_attended(), 0);
  const int columns = test.sparsity.most_attended();
  const Tensor selection = choose(*op, run.begin(/*prefixes=*/false), test.heads, columns, columns);

  Choices choices;
  run.for_each_fed([&](int slot, TreeMask path) {
    const int position = path.depth();
    const auto rows =
        run.device.read(selection.row<int32_t>(choices.size()), test.sparsity.attended(position));
    std::vector<int32_t>& positions = choices.emplace_back();
    for (int seen = 0; seen <= position && positions.size() < rows.size(); ++seen) {
      if (rows[positions.size()] == run.cache_row(slot, path.position_of(seen))) {
        positions.push_back(seen);
      }
    }
    EXPECT_EQ(positions.size(), rows.size()) << "not positions up to " << position << ", in order";
  });
  return choices;
}

using Indexer = CaseTest<LatentCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Indexer, kIndexerCases);

// Rounding the queries to bfloat16 may swap a few pools at the threshold.
TEST_P(Indexer, ChoosesAsTheReference) {
  const Choices actual = run_indexer(test_case(), target());
  const Choices& expected = reference_result(run_indexer);
  std::vector<int32_t> missed;
  size_t chosen = 0;
  for (size_t token = 0; token < expected.size(); ++token) {
    std::ranges::set_difference(expected[token], actual[token], std::back_inserter(missed));
    chosen += expected[token].size();
    if (test_case().ties) {
      EXPECT_EQ(actual[token].back() + 1, std::ssize(actual[token])) << "not the earliest";
    }
  }
  EXPECT_LE(missed.size(), target().dtype == DType::kF32 ? 0 : chosen / 100);
}

struct HeadCase {
  std::string name;
  int heads = 0;
  int inputs = 0;
  int outputs = 0;
  int tokens = 0;
};

const std::vector<HeadCase> kHeadCases = {
    {"keys_one_token", 3, 128, 512, 1},    {"keys_192", 2, 192, 512, 25},
    {"values_one_token", 3, 512, 128, 1},  {"values_many_tokens", 2, 512, 144, 270},
    {"small_many_tokens", 5, 24, 80, 400}, {"many_heads", 70, 8, 16, 530},
};

Floats run_head_product(const HeadCase& test, const Target& target) {
  Device device(target, {.max_tokens = test.tokens});
  MatrixSpec spec;
  for (uint64_t head = 1; head <= test.heads; ++head) {
    spec.parts.push_back(
        WeightSource::from_noise("weight", {test.outputs, test.inputs}, {head, 0, 0.1F}));
  }
  const auto op = device->bind_head_product(spec);
  device->finish_loading();
  const DType dtype = device->activation_dtype();
  const int columns = test.heads * test.inputs;
  const Tensor output = device.blank_tensor(dtype, test.tokens, test.heads * test.outputs);
  op->run(device.put_tensor(noise(1, int64_t{test.tokens} * columns), dtype, columns, 8), output);
  return device.read_tensor(output);
}

using HeadProduct = CaseTest<HeadCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(HeadProduct, kHeadCases);

TEST_P(HeadProduct, MatchesTheReference) {
  EXPECT_TRUE(all_close(run_head_product(test_case(), target()), reference_result(run_head_product),
                        test_case().outputs, target().dtype == DType::kF32 ? 1e-5 : 5e-3));
}

}  // namespace
}  // namespace sapwood
