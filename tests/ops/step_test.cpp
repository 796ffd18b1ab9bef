// Memory, the ops that open a step, and whole steps replayed from a graph.
#include <cmath>
#include <numeric>

#include "ops/device.h"

namespace sapwood {
namespace {

using Integers = std::vector<int32_t>;

using Steps = TargetTest;
SAPWOOD_ON_ALL_TARGETS(Steps);

TEST_P(Steps, MemoryIsZeroedAlignedAndCounted) {
  Device device(GetParam(), {});
  device->finish_loading();
  const int64_t before = device->memory().allocated_bytes;
  auto* values = device.zeros<int32_t>(1 << 20);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(values) % 256, 0);
  EXPECT_GE(device->memory().allocated_bytes - before, 4 << 20);
  EXPECT_LE(device->memory().free_bytes, device->memory().total_bytes);
  device->copy(device.put<int32_t>({1, 2, 3}), values + 1, 12);
  EXPECT_EQ(device.read(values, 6), Integers({0, 1, 2, 3, 0, 0}));
}

TEST_P(Steps, BeginDerivesTheBatchFromRowsAndSlots) {
  const BackendOptions options = {.max_rows = 6, .max_tokens = 9, .context_tokens = 64};
  Device device(GetParam(), options);
  const auto ops = device->bind_step_ops({.vocabulary = 100, .max_logit_rows = 6});
  device->finish_loading();
  DeviceBatch batch(device, options);
  device.write(batch->state.lengths, {11, 12, 13, 14, 15, 16, 17});
  device.write(batch->state.last_tokens, {51, 52, 53, 54, 55, 56, 57});

  ops->begin(batch.upload({
      .rows = {{4, 0, 1, BatchRow::kContinues},
               {0, 0, 1, 7},
               {6, 0, 1, 0},
               {6, 0, 1, 0},
               {2, 0, 3, 30},
               {1, 0, 2, 0}},
      .bindings = {{0, SlotId(2), 1, PageId(8)}, {1, SlotId(2), 3, PageId(9)}},
      .sampled = {{4}, {0}, {5}},
      .tokens = {99, 20, 0, 0, 21, 22, 23, 24, 25},
  }));
  EXPECT_EQ(device.read(batch->tokens, 9), Integers({55, 20, 0, 0, 21, 22, 23, 24, 25}));
  EXPECT_EQ(device.read(batch->positions, 9), Integers({15, 7, 0, 0, 30, 31, 32, 0, 1}));
  EXPECT_EQ(device.read(batch->token_slots, 9), Integers({4, 0, 6, 6, 2, 2, 2, 1, 1}));
  EXPECT_EQ(device.read(batch->row_lengths, 6), Integers({16, 8, 1, 1, 33, 2}));
  EXPECT_EQ(device.read(batch->sampled_tokens, 3), Integers({6, 0, 8}));
  EXPECT_EQ(device.read(batch->state.lengths, 7), Integers({8, 2, 33, 14, 16, 16, 1}));
  EXPECT_EQ(device.read(batch->state.page_table(0, 2), 4), Integers({0, 8, 0, 0}));
  EXPECT_EQ(device.read(batch->state.page_table(1, 2), 4), Integers({0, 0, 0, 9}));
}

TEST_P(Steps, BeginHandlesMoreWorkThanOneBlockOfThreads) {
  constexpr int kRows = 1100;
  constexpr int kLong = 3000;
  const BackendOptions options = {.page_tokens = 1,
                                  .max_rows = kRows + 1,
                                  .max_tokens = kRows + kLong,
                                  .context_tokens = kLong};
  Device device(GetParam(), options);
  const auto ops = device->bind_step_ops({.vocabulary = 100, .max_logit_rows = 1});
  device->finish_loading();
  DeviceBatch batch(device, options);
  Integers counting(kLong);
  std::iota(counting.begin(), counting.end(), 0);
  Integers positions(counting.begin(), counting.begin() + kRows);
  device.write(batch->state.lengths, positions);
  positions.insert(positions.end(), counting.begin(), counting.end());

  Step step;
  for (int row = 0; row < kRows; ++row) {
    step.rows.push_back({row, 0, 1, BatchRow::kContinues});
  }
  step.rows.push_back({kRows, 0, kLong, 0});
  for (const int index : counting) {
    step.bindings.push_back({1, SlotId(kRows), index, PageId(index)});
  }
  ops->begin(batch.upload(step));
  EXPECT_EQ(device.read(batch->positions, kRows + kLong), positions);
  EXPECT_EQ(device.read(batch->state.page_table(1, kRows), kLong), counting);
}

TEST_P(Steps, GatherPicksRowsAndSoftCapBendsThem) {
  constexpr int kWidth = 1003;
  Device device(GetParam(), {.max_rows = 5});
  const auto ops = device->bind_step_ops({.vocabulary = kWidth, .max_logit_rows = 3});
  device->finish_loading();
  const Floats values = noise(1, 5 * kWidth, 100);
  const Integers indices = {4, 0, 4};
  Floats expected;
  for (const int64_t row : indices) {
    expected.insert(expected.end(), &values[row * kWidth], values.data() + (row + 1) * kWidth);
  }

  const Tensor output = device.blank_tensor(DType::kF32, 3, kWidth);
  ops->gather(device.put_tensor(values, DType::kF32, kWidth), device.put(indices), output);
  EXPECT_EQ(device.read_tensor(output), expected);
  ops->soft_cap(output, 30);
  for (float& value : expected) {
    value = 30 * std::tanh(value / 30);
  }
  EXPECT_TRUE(all_close(device.read_tensor(output), expected, kWidth, 1e-5));
}

// One attention layer between a tied embedding and head, decoding a few sequences.
class TinyModel {
 public:
  static constexpr int kVocabulary = 500;
  static constexpr int kWidth = 128;
  static constexpr int kPages = 20;  // for each row

  TinyModel(const Target& target, int rows)
      : rows_(rows),
        options_{.max_rows = rows, .context_tokens = kPages * 16},
        device_(target, options_) {
    const AttentionSpec spec = {2, 1, 64, 64, 0.125F};
    const auto table = load(kVocabulary);
    norm_ = {device_->load_floats(noise(1, kWidth, 0.5F, 1)), 1e-5F};
    embedding_ = device_->bind_embedding({table});
    project_ = device_->bind_linear({load(spec.qkv_size()), nullptr, rows});
    rotary_ = device_->bind_rotary({noise(2, 32, 0.5F, 0.5F)});
    attention_ = device_->bind_attention(spec);
    mix_ = device_->bind_linear({load(kWidth), nullptr, rows});
    head_ = device_->bind_linear({table, nullptr, rows});
    step_ops_ = device_->bind_step_ops({kVocabulary, rows});
    device_->finish_loading();

    batch_.emplace(device_, options_);
    for (const Plane& plane : attention_->planes()) {
      planes_.push_back(
          {device_.zeros<std::byte>(plane.page_bytes * rows * kPages), plane.page_bytes});
    }
    stream_ = device_.blank_tensor(DType::kF32, rows, kWidth);
    angles_ = device_.blank_tensor(DType::kF32, rows, 64);
    qkv_ = device_.blank_tensor(device_->activation_dtype(), rows, spec.qkv_size());
    attended_ = device_.blank_tensor(device_->activation_dtype(), rows, kWidth);
    logits_ = device_.blank_tensor(DType::kF32, rows, kVocabulary);
    tokens_ = device_.zeros<TokenId>(rows);
  }

  // Uploads one step, and never touches it again: each run continues from the last.
  Floats decode(int steps, bool from_graph) {
    Step step;
    for (int row = 0; row < rows_; ++row) {
      step.rows.push_back({row, 0, 1, BatchRow::kContinues});
      step.sampled.push_back({row, {.temperature = 20, .seed = static_cast<uint64_t>(row)}});
      for (int index = 0; index < kPages; ++index) {
        step.bindings.push_back({0, SlotId(row), index, PageId(row * kPages + index)});
      }
    }
    batch_->upload(step);
    std::function<void()> run = [this] { forward(**batch_); };
    if (from_graph) {
      run = device_->capture(run);
    }
    for (int count = 0; count < steps; ++count) {
      run();
    }
    EXPECT_EQ(device_.read((*batch_)->state.lengths, rows_), Integers(rows_, steps));
    return device_.read_tensor(logits_);
  }

 private:
  std::shared_ptr<const Matrix> load(int outputs) {
    const RandomFill fill = {mix_bits(outputs), 0, 0.15F};
    return device_->load_matrix({{WeightSource::from_noise("weight", {outputs, kWidth}, fill)}});
  }

  void forward(const Batch& batch) const {
    step_ops_->begin(batch);
    embedding_->run(batch.tokens, stream_);
    rotary_->run(batch, angles_);
    project_->run({stream_, norm_, qkv_});
    attention_->run({batch, 0, planes_[0], planes_[1], angles_, qkv_, attended_});
    mix_->run({attended_, {}, stream_, true});
    head_->run({stream_, norm_, logits_});
    step_ops_->sample(batch, logits_, tokens_);
  }

  int rows_;
  BackendOptions options_;
  Device device_;
  Norm norm_;
  std::unique_ptr<EmbeddingOp> embedding_;
  std::unique_ptr<LinearOp> project_;
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<AttentionOp> attention_;
  std::unique_ptr<LinearOp> mix_;
  std::unique_ptr<LinearOp> head_;
  std::unique_ptr<StepOps> step_ops_;
  std::optional<DeviceBatch> batch_;
  std::vector<PlaneView> planes_;
  Tensor stream_;
  Tensor angles_;
  Tensor qkv_;
  Tensor attended_;
  Tensor logits_;
  TokenId* tokens_ = nullptr;
};

// The temperature is so high that noise picks the tokens, and rounding does not.
TEST_P(Steps, AGraphReplaysWhatRunsEagerlyAndWhatTheReferenceRuns) {
  for (const auto& [rows, steps] : {std::pair(1, 300), {3, 20}, {24, 5}}) {
    const Floats replayed = TinyModel(GetParam(), rows).decode(steps, true);
    const Floats eager = TinyModel(GetParam(), rows).decode(steps, false);
    const Floats expected =
        TinyModel(reference_target(GetParam().dtype), rows).decode(steps, false);
    EXPECT_TRUE(all_close(replayed, eager, TinyModel::kVocabulary, 1e-3)) << rows << " rows";
    EXPECT_TRUE(all_close(replayed, expected, TinyModel::kVocabulary, 3e-2)) << rows << " rows";
  }
}

}  // namespace
}  // namespace sapwood
