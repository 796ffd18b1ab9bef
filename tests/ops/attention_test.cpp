// Attention over a hostile cache: pages are shuffled, all that is unwritten holds NaN, and every
// stale entry of a page table names a page of NaN.
#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>
#include <random>

#include "ops/handover.h"
#include "ops/stripes.h"
#include "support/quantized.h"

namespace sapwood {
namespace {

constexpr float kEpsilon = 0.01F;
constexpr int kGroup = 1;
constexpr int kStalePage = 0;  // which a new page table names everywhere
constexpr int kSparePage = 1;

struct Sequence {
  int cached = 0;
  int fed = 1;
};

struct AttentionFeatures {
  int page_tokens = 16;
  int padding_rows = 0;
  // Sequence s begins with whole pages of sequence s % families, as far as both are cached.
  int shared_tokens = 0;
  int families = 1;
  int rotary_size = INT_MAX;  // at most the head
  int window = 0;
  float soft_cap = 0;
  bool sinks = false;
  bool norms = false;
  CacheCode code = CacheCode::kNone;
  float key_scale = 1;
  float value_scale = 1;
  DualChunk chunks;
  bool deterministic = false;
  int stripes = 1;
  // If not null, the outputs are those of a product in this format that comes after.
  const char* product_format = nullptr;
  bool hands_over = false;
};

struct AttentionCase : AttentionFeatures {
  AttentionCase(std::string name, int query_heads, int kv_heads, int head_size,
                std::vector<Sequence> sequences, const AttentionFeatures& features = {})
      : AttentionFeatures(features),
        name(std::move(name)),
        query_heads(query_heads),
        kv_heads(kv_heads),
        head_size(head_size),
        sequences(std::move(sequences)) {
    rotary_size = std::min(rotary_size, head_size);
  }

  int qkv_size() const { return (query_heads + 2 * kv_heads) * head_size; }

  int shared_pages(size_t slot) const {
    const int tokens =
        std::min({shared_tokens, sequences[slot].cached, sequences[slot % families].cached});
    return slot < families ? 0 : tokens / page_tokens;
  }

  std::string name;
  int query_heads;
  int kv_heads;
  int head_size;
  std::vector<Sequence> sequences;  // those that feed one token come first
};

const std::vector<Sequence> kMixed = {{0, 1},  {15, 1},  {16, 1},  {130, 1}, {0, 2},
                                      {0, 17}, {29, 35}, {64, 64}, {7, 70}};

std::vector<Sequence> decoding(int count, int stride) {
  std::vector<Sequence> sequences(count);
  for (int index = 0; index < count; ++index) {
    sequences[index].cached = index * stride % 301;
  }
  return sequences;
}

// Enough rows for a GPU to read their prefixes together. A few end early, or too early to join.
std::vector<Sequence> kindred(int count) {
  std::vector<Sequence> sequences(count);
  for (int index = 0; index < count; ++index) {
    sequences[index].cached = index % 13 == 12 ? 29 * index % 500 : 700 - 150 * (index % 3) + index;
  }
  sequences.push_back({400, 9});
  return sequences;
}

// A GPU's block meets tiles that fill both of its halves and tiles that do not, in any order.
std::vector<Sequence> short_and_long(int count) {
  std::vector<Sequence> sequences(count);
  for (int index = 0; index < count; ++index) {
    sequences[index] = {index % 7 == 0 ? 270 : index, index % 5 == 0 ? 66 : 2};
  }
  return sequences;
}

const std::vector<AttentionCase> kAttentionCases = {
    {"first_token", 4, 2, 64, {{0, 1}}},
    {"group_1", 3, 3, 64, kMixed},
    {"group_2", 4, 2, 128, kMixed},
    {"group_3", 9, 3, 64, kMixed},
    {"group_4", 8, 2, 128, kMixed},
    {"group_7", 7, 1, 64, kMixed},
    {"group_8", 8, 1, 128, kMixed},
    {"group_16", 16, 1, 64, kMixed},
    {"head_32", 4, 2, 32, kMixed},
    {"head_80", 4, 2, 80, kMixed},
    {"head_96", 2, 2, 96, kMixed},
    {"head_256", 4, 2, 256, kMixed},
    {"page_1", 4, 2, 64, kMixed, {.page_tokens = 1}},
    {"page_4", 4, 2, 128, kMixed, {.page_tokens = 4}},
    {"page_64", 4, 2, 128, kMixed, {.page_tokens = 64}},
    {"page_256", 4, 2, 64, kMixed, {.page_tokens = 256}},
    {"padded_mixed", 4, 2, 64, kMixed, {.padding_rows = 3}},
    {"shared_prefix", 4, 2, 64, {{70, 1}, {64, 1}, {64, 30}, {80, 9}}, {.shared_tokens = 64}},
    {"prefix_of_many", 7, 1, 64, kindred(40), {.padding_rows = 2, .shared_tokens = 640}},
    {"prefixes_of_families",
     4,
     2,
     96,
     kindred(36),
     {.page_tokens = 4, .shared_tokens = 690, .families = 3, .soft_cap = 3, .sinks = true}},
    {"prefixes_fp8",
     2,
     1,
     128,
     kindred(36),
     {.shared_tokens = 690, .families = 3, .code = CacheCode::kE4M3, .value_scale = 0.01F}},
    {"prefill_one_row", 4, 1, 128, {{0, 515}}},
    {"prefill_chunks_after_long_prefixes", 4, 2, 64, {{2047, 40}, {1000, 3}}},
    {"decode_one_row", 8, 2, 128, {{200, 1}}},
    {"decode_one_long_row", 8, 2, 128, {{4500, 1}}},
    {"decode_long_and_short", 4, 4, 64, {{3000, 1}, {2, 1}, {1023, 1}, {1024, 1}}},
    {"decode_long_page_1", 7, 1, 128, {{1500, 1}, {600, 1}}, {.page_tokens = 1}},
    {"decode_long_head_256", 2, 1, 256, {{2100, 1}}, {.page_tokens = 64, .padding_rows = 1}},
    {"decode_many_rows", 8, 2, 64, decoding(70, 37)},
    {"decode_padded", 16, 1, 128, decoding(5, 63), {.padding_rows = 3}},
    {"long_decode_beside_prefill", 4, 1, 64, {{2500, 1}, {0, 90}}},
    {"window_5", 4, 2, 64, kMixed, {.window = 5}},
    {"window_32", 4, 2, 128, kMixed, {.window = 32}},
    {"window_page_1", 4, 2, 64, kMixed, {.page_tokens = 1, .window = 21}},
    {"window_long", 4, 2, 64, {{3000, 1}, {699, 1}, {1500, 150}}, {.window = 700}},
    {"window_decode", 4, 1, 128, {{2300, 1}, {40, 1}}, {.page_tokens = 64, .window = 1030}},
    {"soft_cap", 4, 2, 128, kMixed, {.soft_cap = 1.5F}},
    {"sinks", 8, 2, 64, kMixed, {.sinks = true}},
    {"sinks_long_decode", 8, 2, 64, {{2000, 1}, {1, 1}}, {.sinks = true}},
    {"norms", 4, 2, 128, kMixed, {.norms = true}},
    {"norms_decode", 4, 2, 128, decoding(3, 100), {.norms = true}},
    {"partial_rotation", 4, 2, 128, kMixed, {.rotary_size = 32}},
    {"partial_rotation_decode", 4, 2, 80, decoding(3, 100), {.rotary_size = 48}},
    {"odd_rotation", 4, 2, 80, decoding(3, 100), {.rotary_size = 20}},
    {"fp8", 8, 2, 128, kMixed, {.code = CacheCode::kE4M3}},
    {"fp8_head_80", 4, 2, 80, kMixed, {.page_tokens = 1, .window = 21, .code = CacheCode::kE4M3}},
    {"fp8_long", 4, 2, 64, {{2500, 1}, {300, 90}}, {.norms = true, .code = CacheCode::kE4M3}},
    {"fp8_many_tiles",
     8,
     2,
     128,
     {{900, 1}, {500, 140}},
     {.window = 450, .code = CacheCode::kE4M3}},
    {"fp8_old_and_new_tiles", 8, 8, 64, short_and_long(60), {.code = CacheCode::kE4M3}},
    {"fp8_prefill", 4, 1, 128, {{0, 300}, {100, 420}}, {.window = 200, .code = CacheCode::kE4M3}},
    {"fp8_scaled",
     4,
     2,
     128,
     kMixed,
     {.code = CacheCode::kE4M3, .key_scale = 0.011F, .value_scale = 0.003F}},
    {"fp8_e5m2", 4, 2, 64, kMixed, {.code = CacheCode::kE5M2}},
    {"fp8_e5m2_subnormal",
     2,
     1,
     256,
     kMixed,
     {.code = CacheCode::kE5M2, .key_scale = 1e4F, .value_scale = 3e4F}},
    {"unused_scales", 4, 2, 64, {{20, 1}, {3, 9}}, {.key_scale = 3, .value_scale = 5}},
    {"dual_chunk", 8, 2, 128, kMixed, {.norms = true, .chunks = {32, 40, 50}}},
    {"dual_chunk_ragged", 4, 2, 64, kMixed, {.chunks = {21, 50}}},
    {"dual_chunk_head_96", 4, 2, 96, kMixed, {.page_tokens = 1, .window = 70, .chunks = {27, 33}}},
    {"dual_chunk_long",
     4,
     1,
     64,
     {{1700, 1}, {1100, 90}},
     {.code = CacheCode::kE4M3, .chunks = {384, 448}}},
    {"deterministic", 8, 2, 128, kMixed, {.padding_rows = 2, .deterministic = true}},
    {"deterministic_many_rows", 4, 1, 64, decoding(70, 37), {.deterministic = true}},
    // More tiles of queries than a GPU has multiprocessors.
    {"prefill_many_rows", 16, 8, 64, std::vector<Sequence>(14, {60, 70})},
    {"prefill_short_and_long_tiles", 8, 8, 64, short_and_long(60)},
    {"stripes_2", 8, 1, 128, kMixed, {.padding_rows = 2, .norms = true, .stripes = 2}},
    {"stripes_8", 16, 1, 64, kMixed, {.page_tokens = 8, .soft_cap = 2, .stripes = 8}},
    {"stripes_long", 4, 1, 64, {{2600, 1}, {700, 90}}, {.sinks = true, .stripes = 2}},
    {"stripes_fp8", 4, 1, 128, kMixed, {.window = 21, .code = CacheCode::kE4M3, .stripes = 2}},
    {"stripes_beyond_a_window", 4, 1, 80, kMixed, {.window = 3, .sinks = true, .stripes = 4}},
    {"stripes_with_empty_tiles",
     2,
     2,
     64,
     std::vector<Sequence>(150, {5, 2}),
     {.page_tokens = 32, .window = 2, .sinks = true, .stripes = 4}},
    {"stripes_deterministic", 4, 1, 64, kMixed, {.deterministic = true, .stripes = 2}},
    {"no_rotation", 4, 2, 64, kMixed, {.rotary_size = 0}},
    {"everything",
     6,
     2,
     96,
     kMixed,
     {.page_tokens = 8,
      .padding_rows = 2,
      .rotary_size = 48,
      .window = 40,
      .soft_cap = 3,
      .sinks = true,
      .norms = true}},
};

RotarySpec rotary_spec(int rotary_size, const DualChunk& chunks = {}) {
  RotarySpec spec = {.magnitude = 1.125F, .chunks = chunks};
  for (int pair = 0; pair < rotary_size / 2; ++pair) {
    spec.frequencies.push_back(std::pow(10000.0F, -2.0F * pair / rotary_size));
  }
  return spec;
}

struct AttentionValues {
  explicit AttentionValues(const AttentionCase& test)
      : query_scale(noise(1, test.head_size, 0.5F, 1)),
        key_scale(noise(2, test.head_size, 0.5F, 1)),
        sinks(noise(3, test.query_heads, 4, 4)) {
    for (const auto& [cached, fed] : test.sequences) {
      qkv.push_back(noise(qkv.size() + 4, int64_t{cached + fed + 1} * test.qkv_size(), 1.75F));
    }
  }

  Floats query_scale;
  Floats key_scale;
  Floats sinks;
  std::vector<Floats> qkv;  // [sequence][position, qkv_size]
};

BackendOptions options_for(const AttentionCase& test) {
  BackendOptions options = {.page_tokens = test.page_tokens,
                            .cache_code = test.code,
                            .deterministic = test.deterministic};
  options.max_rows = static_cast<int>(test.sequences.size()) + test.padding_rows;
  options.max_tokens = test.padding_rows;
  for (const auto& [cached, fed] : test.sequences) {
    options.max_tokens += std::max(cached, fed);
    options.context_tokens = std::max(options.context_tokens, cached + fed + 100);
  }
  return options;
}

// Runs a case in three steps: cache the prefixes, feed the tokens, and decode one more.
class AttentionRun {
 public:
  AttentionRun(const AttentionCase& test, const Target& target)
      : test_(test), values_(test), device_(target, options_for(test)) {
    bind_ops();
    batch_.emplace(device_, options_for(test));
    deal_pages();
  }

  // The outputs of the last two steps.
  Floats outputs() {
    std::vector<BatchRow> prefixes;
    std::vector<BatchRow> fed;
    std::vector<BatchRow> next;
    for (int slot = 0; slot < test_.sequences.size(); ++slot) {
      const Sequence& sequence = test_.sequences[slot];
      const int shared = test_.shared_pages(slot) * test_.page_tokens;
      if (sequence.cached > shared) {
        prefixes.push_back({slot, 0, sequence.cached - shared, shared});
      }
      fed.push_back({slot, 0, sequence.fed, sequence.cached});
      next.push_back({slot, 0, 1, sequence.cached + sequence.fed});
    }
    std::ranges::sort(prefixes, {}, &BatchRow::token_count);
    if (!prefixes.empty()) {
      run_step(fillers_, prefixes, 0);
    }
    Floats outputs = run_step(attentions_, fed, test_.padding_rows);
    std::ranges::copy(run_step(attentions_, next, test_.padding_rows), back_inserter(outputs));

    for (const PlaneView& plane : planes_) {
      const auto stale = device_.read(plane.data + kStalePage * plane.page_bytes, plane.page_bytes);
      EXPECT_EQ(std::ranges::count(stale, std::byte{0xff}), plane.page_bytes);
    }
    return outputs;
  }

 private:
  using Ops = std::vector<std::unique_ptr<AttentionOp>>;  // one for each stripe

  void bind_ops() {
    AttentionSpec spec = {test_.query_heads, test_.kv_heads, test_.head_size, test_.rotary_size};
    spec.scale = 1 / std::sqrt(static_cast<float>(test_.head_size));
    spec.soft_cap = test_.soft_cap;
    spec.window = test_.window;
    spec.chunks = test_.chunks;
    spec.key_scale = test_.key_scale;
    spec.value_scale = test_.value_scale;
    spec.sinks = test_.sinks ? device_->load_floats(values_.sinks) : nullptr;
    if (test_.norms) {
      spec.query_norm = {device_->load_floats(values_.query_scale), kEpsilon};
      spec.key_norm = {device_->load_floats(values_.key_scale), kEpsilon};
    }
    for (int rank = 0; rank < test_.stripes; ++rank) {
      spec.stripe = {rank, test_.stripes};
      spec.window = test_.window;
      attentions_.push_back(device_->bind_attention(spec));
      spec.window = 1;
      fillers_.push_back(device_->bind_attention(spec));
      spec.sinks = nullptr;
    }
    if (test_.rotary_size > 0) {
      rotary_ = device_->bind_rotary(rotary_spec(test_.rotary_size, test_.chunks));
    }
    step_ops_ = device_->bind_step_ops({.vocabulary = 32, .max_logit_rows = 1});
    if (test_.product_format != nullptr) {
      const int width = test_.query_heads * test_.head_size;
      product_ = device_->bind_linear(
          {device_->load_matrix({{random_quantized(test_.product_format, width, width, 1)}}),
           nullptr, options_for(test_).max_tokens});
    }
    if (test_.hands_over) {
      offer_handover(*attentions_[0], *product_);
    }
    device_->finish_loading();
  }

  Floats project(Tensor attended) {
    if (product_->kernels().find("8-bit") != std::string::npos) {
      EXPECT_EQ(std::isnan(device_.read_tensor(attended)[0]), test_.hands_over);
    }
    const Tensor projected = device_.blank_tensor(DType::kF32, attended.rows, attended.columns);
    product_->run({.input = attended, .output = projected});
    return device_.read_tensor(projected);
  }

  void deal_pages() {
    const int table_pages = (*batch_)->state.table_pages;
    std::vector<int> free_pages(test_.sequences.size() * table_pages);
    std::iota(free_pages.begin(), free_pages.end(), kSparePage + 1);
    std::ranges::shuffle(free_pages, std::mt19937(1));
    for (size_t slot = 0; slot < test_.sequences.size(); ++slot) {
      const auto first = free_pages.begin() + slot * table_pages;
      pages_.emplace_back(first, first + table_pages);
      std::copy_n(free_pages.begin() + slot % test_.families * table_pages,
                  test_.shared_pages(slot), pages_[slot].begin());
    }
    for (const auto& attention : attentions_) {
      for (const Plane& plane : attention->planes()) {
        const std::vector<uint8_t> nans((free_pages.size() + 2) * plane.page_bytes, 0xff);
        planes_.push_back({reinterpret_cast<std::byte*>(device_.put(nans)), plane.page_bytes});
      }
    }
  }

  // Binds the pages that the row may read, and no others.
  void bind_pages(const BatchRow& row, std::vector<PageBinding>& bindings) const {
    const int oldest = test_.window > 0 ? row.start - test_.window + 1 : 0;
    for (int index = 0; index * test_.page_tokens < row.start + row.token_count; ++index) {
      const bool stale = (index + 1) * test_.page_tokens <= oldest;
      bindings.push_back(
          {kGroup, SlotId(row.slot), index, PageId(stale ? kStalePage : pages_[row.slot][index])});
    }
  }

  // Returns the outputs of `rows`, without those of the padding.
  Floats run_step(const Ops& ops, const std::vector<BatchRow>& rows, int padding_rows) {
    const int64_t qkv_size = test_.qkv_size();
    const int output_size = test_.query_heads * test_.head_size;
    Step step = {rows, {{kGroup, SlotId(batch_->spare_slot()), 0, PageId(kSparePage)}}};
    Floats qkv;
    for (const BatchRow& row : rows) {
      bind_pages(row, step.bindings);
      const float* first = &values_.qkv[row.slot][row.start * qkv_size];
      qkv.insert(qkv.end(), first, first + row.token_count * qkv_size);
    }
    const int64_t singles = std::ranges::count(rows, 1, &BatchRow::token_count);
    step.rows.insert(step.rows.begin() + singles, padding_rows, {batch_->spare_slot(), 0, 1, 0});
    qkv.insert(qkv.begin() + singles * qkv_size, padding_rows * qkv_size, 0.5F);

    const Batch& batch = batch_->upload(step);
    const DType dtype = device_->activation_dtype();
    const StripeResults results(device_, test_.stripes, batch.shape.tokens, test_.query_heads,
                                test_.head_size);
    const Tensor angles = device_.blank_tensor(DType::kF32, batch.shape.tokens,
                                               test_.rotary_size * test_.chunks.rotations());
    step_ops_->begin(batch);
    if (rotary_) {
      rotary_->run(batch, angles);
    }
    for (int rank = 0; rank < test_.stripes; ++rank) {
      ops[rank]->run({batch, kGroup, planes_[2 * rank], planes_[2 * rank + 1],
                      rotary_ ? angles : Tensor(), device_.put_tensor(qkv, dtype, test_.qkv_size()),
                      results.output(rank), results.log_totals(rank)});
    }
    Floats outputs =
        product_ && &ops == &attentions_ ? project(results.output(0)) : results.merged();
    const auto padding = outputs.begin() + singles * output_size;
    outputs.erase(padding, padding + int64_t{padding_rows} * output_size);
    return outputs;
  }

  const AttentionCase& test_;
  AttentionValues values_;
  Device device_;
  Ops attentions_;
  Ops fillers_;  // have a window of 1, so they cache a long prefix cheaply
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<StepOps> step_ops_;
  std::unique_ptr<LinearOp> product_;
  std::optional<DeviceBatch> batch_;
  std::vector<std::vector<int>> pages_;  // [slot][index]
  std::vector<PlaneView> planes_;
};

Floats run_attention(const AttentionCase& test, const Target& target) {
  return AttentionRun(test, target).outputs();
}

using Attention = CaseTest<AttentionCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(Attention, kAttentionCases);

TEST_P(Attention, MatchesTheReference) {
  if (target().name == "cuda" && test_case().rotary_size % 16 != 0) {
    EXPECT_THROW(run_attention(test_case(), target()), StartupError);
    return;
  }
  EXPECT_TRUE(all_close(run_attention(test_case(), target()),
                        reference_result(on_one_rank<run_attention, AttentionCase>),
                        test_case().query_heads * test_case().head_size,
                        target().dtype == DType::kF32 ? 1e-4 : 3e-2));
}

using RoundedAttention = TargetTest;
INSTANTIATE_TEST_SUITE_P(, RoundedAttention, testing::ValuesIn(cuda_targets()), TestName());

// The rows decode whole and in parts, and one feeds a prompt.
TEST_P(RoundedAttention, GivesAProductTheCodesThatItWouldHaveMadeItself) {
  std::vector<Sequence> sequences(130, {.cached = 3});
  sequences[1].cached = 700;
  sequences.push_back({.cached = 5, .fed = 37});
  for (const int head_size : {64, 128, 256}) {
    const char* format = head_size == 128 ? "fp8_channel" : "int8";
    AttentionCase test("", 3072 / head_size, 2, head_size, sequences, {.product_format = format});
    const Floats apart = run_attention(test, GetParam());
    test.hands_over = true;
    EXPECT_TRUE(run_attention(test, GetParam()) == apart) << "with heads of " << head_size;
  }
}

using CpuAttention = TargetTest;
INSTANTIATE_TEST_SUITE_P(, CpuAttention, testing::ValuesIn(cpu_targets()), TestName());

TEST_P(CpuAttention, IsTheSameInAnyBatchAndAnyChunks) {
  const auto run = [&](const std::vector<Sequence>& sequences) {
    return run_attention({"", 6, 2, 64, sequences, {.window = 600}}, GetParam());
  };
  const Floats whole = run({{0, 700}});
  const Floats last_chunk = run({{555, 145}});
  EXPECT_TRUE(std::equal(last_chunk.rbegin(), last_chunk.rend(), whole.rbegin()));
  const Floats in_a_batch = run({{700, 1}, {3, 1}, {20, 30}});
  EXPECT_TRUE(std::equal(whole.end() - 6 * 64, whole.end(), in_a_batch.begin()));
}

const std::vector<AttentionCase> kDeterministicCases = {
    {"plain", 8, 2, 128, {}},
    {"window", 6, 2, 64, {}, {.window = 200, .soft_cap = 4, .sinks = true, .norms = true}},
    {"head_96", 3, 1, 96, {}, {.page_tokens = 1, .window = 150}},
    {"fp8_dual_chunk", 4, 1, 128, {}, {.code = CacheCode::kE4M3, .chunks = {150, 170, 100}}},
};

using DeterministicAttention = CaseTest<AttentionCase>;
SAPWOOD_CASES_ON_FAST_TARGETS(DeterministicAttention, kDeterministicCases);

TEST_P(DeterministicAttention, GivesATokenTheSameBitsDecodedOrInAnyChunk) {
  AttentionCase test = test_case();
  test.deterministic = true;
  const auto run = [&](const std::vector<Sequence>& sequences) {
    test.sequences = sequences;
    return run_attention(test, target());
  };
  const int64_t width = test.query_heads * test.head_size;
  const Floats whole = run({{0, 400}});
  const auto matches = [&](int cached, int fed, const Sequence& neighbor) {
    const Floats part = run({{cached, fed}, neighbor});
    return std::equal(part.begin(), part.begin() + fed * width, whole.begin() + cached * width);
  };
  EXPECT_TRUE(matches(333, 1, {20, 30}));
  EXPECT_TRUE(matches(127, 1, {3, 1}));
  EXPECT_TRUE(matches(255, 77, {0, 5}));
}

using RelayedAttention = TargetTest;
INSTANTIATE_TEST_SUITE_P(, RelayedAttention, testing::ValuesIn(cuda_targets()), TestName());

// The fewer the rows, the more blocks take turns at each.
TEST_P(RelayedAttention, GivesALongRowItsBitsOfPrefillWhateverSharesItsTiles) {
  for (const auto& [head_size, window] : {std::pair{128, 0}, {64, 1300}}) {
    const auto run = [&](const std::vector<Sequence>& sequences) {
      const AttentionFeatures features{.window = window, .sinks = true, .deterministic = true};
      return run_attention({"", 6, 2, head_size, sequences, features}, GetParam());
    };
    const int64_t width = int64_t{6} * head_size;
    const Floats whole = run({{0, 2600}});
    for (const auto& [cached, rows] :
         {std::pair{2599, 1}, {2048, 2}, {2047, 1}, {2300, 13}, {1100, 26}, {2500, 51}}) {
      std::vector<Sequence> sequences(rows, {130, 1});
      sequences[0].cached = cached;
      const Floats decoded = run(sequences);
      EXPECT_TRUE(
          std::equal(decoded.begin(), decoded.begin() + width, whole.begin() + cached * width))
          << "after " << cached << " with heads of " << head_size;
    }
  }
}

// One query or key head, normalized and rotated.
std::vector<double> dense_head(const AttentionCase& test, const float* raw, const Floats& scale,
                               int position) {
  std::vector<double> head(raw, raw + test.head_size);
  const double mean = std::inner_product(raw, raw + test.head_size, raw, 0.0) / test.head_size;
  for (int index = 0; test.norms && index < test.head_size; ++index) {
    head[index] *= scale[index] / std::sqrt(mean + kEpsilon);
  }
  const auto [frequencies, magnitude, chunks] = rotary_spec(test.rotary_size);
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    double& x = head[pair];
    double& y = head[pair + frequencies.size()];
    const double radius = magnitude * std::hypot(x, y);
    const double angle = std::atan2(y, x) + position * frequencies[pair];
    x = radius * std::cos(angle);
    y = radius * std::sin(angle);
  }
  return head;
}

// Appends one token's output, from the sequence's plain history and with no cache.
void dense_attention(const AttentionCase& test, const AttentionValues& values, int slot,
                     int position, Floats& outputs) {
  const auto raw = [&](int at, int head) {
    return &values.qkv[slot][at * test.qkv_size() + head * test.head_size];
  };
  for (int head = 0; head < test.query_heads; ++head) {
    const int key_head = test.query_heads + head * test.kv_heads / test.query_heads;
    const auto query = dense_head(test, raw(position, head), values.query_scale, position);
    double total = test.sinks ? std::exp(values.sinks[head]) : 0;
    std::vector<double> sums(test.head_size);
    for (int at = position; at >= 0 && (test.window == 0 || position - at < test.window); --at) {
      const auto key = dense_head(test, raw(at, key_head), values.key_scale, at);
      const double logit = std::inner_product(key.begin(), key.end(), query.begin(), 0.0) /
                           std::sqrt(test.head_size);
      const double weight =
          std::exp(test.soft_cap > 0 ? test.soft_cap * std::tanh(logit / test.soft_cap) : logit);
      total += weight;
      for (int index = 0; index < test.head_size; ++index) {
        sums[index] += weight * raw(at, key_head + test.kv_heads)[index];
      }
    }
    for (const double sum : sums) {
      outputs.push_back(sum / total);
    }
  }
}

TEST(ReferenceAttention, MatchesTheDenseFormula) {
  const std::vector<Sequence> sequences = {{0, 1}, {21, 1}, {0, 9}, {13, 6}};
  const std::vector<AttentionCase> cases = {
      {"plain", 4, 2, 8, sequences},
      {"everything",
       6,
       2,
       8,
       sequences,
       {.page_tokens = 4,
        .padding_rows = 2,
        .rotary_size = 4,
        .window = 7,
        .soft_cap = 2,
        .sinks = true,
        .norms = true}},
  };
  for (const AttentionCase& test : cases) {
    const AttentionValues values(test);
    Floats expected;
    Floats next;
    for (int slot = 0; slot < sequences.size(); ++slot) {
      const auto [cached, fed] = sequences[slot];
      for (int offset = 0; offset <= fed; ++offset) {
        dense_attention(test, values, slot, cached + offset, offset < fed ? expected : next);
      }
    }
    expected.insert(expected.end(), next.begin(), next.end());
    EXPECT_TRUE(all_close(run_attention(test, reference_target(DType::kF32)), expected,
                          test.head_size, 1e-5))
        << test.name;
  }
}

using Rotary = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Rotary);

TEST_P(Rotary, StaysAccurateAtDistantPositions) {
  const BackendOptions options = {.max_rows = 3, .max_tokens = 5, .context_tokens = 1 << 20};
  const RotarySpec spec = rotary_spec(40);
  Device device(GetParam(), options);
  const auto rotary = device->bind_rotary(spec);
  const auto step_ops = device->bind_step_ops({.vocabulary = 32, .max_logit_rows = 1});
  device->finish_loading();
  DeviceBatch batch(device, options);
  const Tensor angles = device.blank_tensor(DType::kF32, 5, 40);
  step_ops->begin(batch.upload({{{0, 0, 1, 1000000}, {1, 0, 2, 0}, {2, 0, 2, 131070}}}));
  rotary->run(*batch, angles);

  Floats expected;
  for (const float position : {1000000.0F, 0.0F, 1.0F, 131070.0F, 131071.0F}) {
    for (int column = 0; column < 40; ++column) {
      const double angle = position * spec.frequencies[column % 20];
      expected.push_back(spec.magnitude * (column < 20 ? std::cos(angle) : std::sin(angle)));
    }
  }
  EXPECT_TRUE(all_close(device.read_tensor(angles), expected, 40, 1e-5));
}

}  // namespace
}  // namespace sapwood
