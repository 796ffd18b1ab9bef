// The ops of hybrid models, against the reference. transformers holds the reference to the truth.
#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/device.h"
#include "ops/trees.h"

namespace sapwood {
namespace {

using enum RecurrenceRule;

Floats read_all(Device& device, std::initializer_list<Tensor> tensors) {
  Floats all;
  for (const Tensor& tensor : tensors) {
    const Floats values = device.read_tensor(tensor);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

struct RecurrenceCase {
  std::string name;
  RecurrenceSpec spec;
  float step_mean = -3;  // slow decay, so that a lost state shows
};

const RecurrenceCase kRecurrenceCases[] = {
    {"gated_delta", {kGatedDelta, 2, 6, 128, 128}},
    {"gated_delta_small", {kGatedDelta, 3, 3, 32, 16}},
    {"gated_delta_steep", {kGatedDelta, 1, 2, 64, 48}, 6},
    {"mamba", {kMamba2, 2, 8, 128, 64}},
    {"mamba_clamped", {kMamba2, 1, 3, 256, 80, 0.03F, 0.1F}},
    {"channel_delta", {kChannelDelta, 2, 2, 128, 128, 0, INFINITY, -5}},
    {"channel_delta_at_floor", {kChannelDelta, 1, 1, 256, 32, 0, INFINITY, -5}, 6},
    {"channel_delta_no_floor", {kChannelDelta, 5, 5, 64, 64}},
    {"channel_delta_steep", {kChannelDelta, 1, 1, 32, 64}, 12},
};

// Each is {slot, unused, tokens, start}. Rows stop within a tail, on a chunk's edge and beside it;
// the last step gives two used pages to new sequences.
const std::vector<BatchRow> kSteps[] = {
    {{3, 0, 1, 0}, {0, 0, 150, 0}, {1, 0, 2, 0}, {4, 0, 16, 0}, {2, 0, 33, 0}},
    {{0, 0, 1, 150}, {1, 0, 1, 2}, {3, 0, 15, 1}, {2, 0, 2, 33}, {4, 0, 81, 16}},
    {{4, 0, 1, 97}, {3, 0, 1, 16}, {2, 0, 1, 35}, {1, 0, 1, 3}, {0, 0, 1, 151}},
    {{0, 0, 1, 0}, {2, 0, 1, 36}, {4, 0, 17, 0}, {1, 0, 3, 4}},
};

class RecurrenceRun {
 public:
  RecurrenceRun(const RecurrenceCase& test, const Target& target)
      : device_(target, kOptions), spec_(test.spec) {
    spec_.filter = device_->load_floats(noise(1, RecurrenceSpec::kTaps * spec_.channels()));
    spec_.filter_bias = device_->load_floats(noise(2, spec_.channels(), 0.3F));
    spec_.rates = device_->load_floats(noise(3, spec_.value_heads, 0.5F, 1));
    spec_.step_bias = device_->load_floats(noise(4, spec_.step_width(), 1, test.step_mean));
    spec_.skips = device_->load_floats(noise(5, spec_.value_heads, spec_.is_delta() ? 0 : 1));
    op_ = device_->bind_recurrence(spec_);
    step_ops_ = device_->bind_step_ops({8, kSlots});
    device_->finish_loading();
    batches_.emplace(device_, kOptions);
    for (const Plane& plane : op_->planes()) {
      const int64_t stride = round_up(plane.page_bytes + 1, 256);
      planes_.push_back({device_.put(std::vector(kSlots * stride, std::byte{0xff})), stride});
    }
    for (int slot = 0; slot < kSlots; ++slot) {
      bindings_.push_back({1, SlotId(slot), 0, PageId((slot + 2) % kSlots)});
    }
  }

  void feed(const std::vector<BatchRow>& rows) { run(batches_->upload({rows, bindings_})); }

  // Tries one tree in each of the first slots, and then keeps the paths to their tips.
  void verify(const Parents& parents, const std::vector<int>& starts, std::vector<int32_t> tips) {
    const int width = static_cast<int>(parents.size());
    std::vector<BatchRow> rows;
    std::vector<uint64_t> skipped;
    for (int slot = 0; slot < std::ssize(starts); ++slot) {
      rows.push_back({slot, slot * width, width, starts[slot]});
      for (int node = 0; node < width; ++node) {
        skipped.push_back(skipped_by(parents, node));
      }
    }
    Batch batch = batches_->upload({rows, bindings_});
    batch.shape.tentative = true;
    batch.skipped = std::ranges::max(skipped) > 0 ? device_.put(skipped) : nullptr;
    const RecurrenceArguments arguments = run(batch);

    for (BatchRow& row : rows) {
      row.token_count = 0;
      for (int node = tips[row.slot]; node >= 0; node = parents[node]) {
        row.token_count += 1;
      }
      tips[row.slot] += row.first_token;
    }
    batch.shape.tentative = false;
    batch.rows = device_.put(rows);
    batch.sampled_tokens = device_.put(tips);
    op_->run(arguments);
  }

  const Floats& outputs() const { return outputs_; }

 private:
  static constexpr int kSlots = 5;
  static inline const BackendOptions kOptions{
      .max_rows = kSlots, .max_tokens = 202, .context_tokens = 256};

  RecurrenceArguments run(const Batch& batch) {
    const DType dtype = device_->activation_dtype();
    const auto input = [&](int columns) {
      return device_.put_tensor(noise(++seed_, int64_t{batch.shape.tokens} * columns, 2), dtype,
                                columns, 8);
    };
    const RecurrenceArguments arguments{
        .batch = batch,
        .group = 1,
        .tails = planes_[0],
        .states = planes_[1],
        .qkv = input(spec_.channels()),
        .steps = input(spec_.step_width()),
        .strengths = input(spec_.value_heads),
        .output = device_.blank_tensor(dtype, batch.shape.tokens, spec_.value_width()),
    };
    device_->capture([&] {
      step_ops_->begin(batch);
      op_->run(arguments);
    })();
    const Floats values = device_.read_tensor(arguments.output);
    outputs_.insert(outputs_.end(), values.begin(), values.end());
    return arguments;
  }

  Device device_;
  RecurrenceSpec spec_;
  std::unique_ptr<RecurrenceOp> op_;
  std::unique_ptr<StepOps> step_ops_;
  std::optional<DeviceBatch> batches_;
  std::vector<PlaneView> planes_;  // full of NaN, with gaps between pages
  std::vector<PageBinding> bindings_;
  uint64_t seed_ = 10;
  Floats outputs_;
};

Floats run_ragged_steps(const RecurrenceCase& test, const Target& target) {
  RecurrenceRun run(test, target);
  for (const std::vector<BatchRow>& rows : kSteps) {
    run.feed(rows);
  }
  return run.outputs();
}

// Kept paths are shorter than a tail, as long, and longer. One tree starts its sequence.
Floats run_drafts(const RecurrenceCase& test, const Target& target) {
  RecurrenceRun run(test, target);
  run.feed({{0, 0, 1, 0}, {1, 0, 5, 0}, {2, 0, 2, 0}});
  run.verify(kTree, {1, 5, 2, 0}, {0, 5, 4, 8});
  run.verify({-1, 0, 1, 2}, {2, 7, 5}, {3, 0, 1});
  Parents largest;
  for (int node = 0; node < 64; ++node) {
    largest.push_back((node + 2) / 3 - 1);
  }
  run.verify(largest, {6}, {63});
  run.feed({{0, 0, 1, 11}, {1, 0, 1, 8}, {2, 0, 1, 7}, {3, 0, 1, 5}});
  return run.outputs();
}

class RecurrenceTest : public CaseTest<RecurrenceCase> {
 protected:
  void expect_as_reference(const auto& run) const {
    EXPECT_TRUE(all_close(run(test_case(), target()), reference_result(run),
                          test_case().spec.value_width(), target().name == "cuda" ? 3e-2 : 1e-4));
  }
};

// A lambda has a type of its own, and so its own cache of the reference's results.
TEST_P(RecurrenceTest, CarriesItsStateThroughRaggedSteps) {
  expect_as_reference([](const auto&... arguments) { return run_ragged_steps(arguments...); });
}

TEST_P(RecurrenceTest, TriesDraftsAndKeepsOnePath) {
  expect_as_reference([](const auto&... arguments) { return run_drafts(arguments...); });
}

SAPWOOD_CASES_ON_FAST_TARGETS(RecurrenceTest, kRecurrenceCases);

struct GateCase {
  std::string name;
  OutputGateSpec::Kind kind;
  int group_size;
  bool normalizes = true;
};

const GateCase kGateCases[] = {
    {"attention", OutputGateSpec::Kind::kSigmoid, 256, false},
    {"sigmoid", OutputGateSpec::Kind::kSigmoid, 24},
    {"silu", OutputGateSpec::Kind::kSilu, 128},
    {"silu_first", OutputGateSpec::Kind::kSiluFirst, 640},
};
constexpr int kGateGroups = 5;

Floats run_gate(const GateCase& test, const Target& target) {
  Device device(target, {});
  const int columns = kGateGroups * test.group_size;
  const Norm norm = {device->load_floats(noise(1, columns, 0.5F, 1)), 0.01F};
  const auto op =
      device->bind_output_gate({test.kind, test.group_size, test.normalizes ? norm : Norm{}});
  device->finish_loading();
  const DType dtype = device->activation_dtype();
  const Tensor values = device.put_tensor(noise(2, 7 * columns), dtype, columns, 8);
  op->run(values, device.put_tensor(noise(3, 7 * columns, 6), dtype, columns, 24));
  return device.read_tensor(values);
}

using OutputGateTest = CaseTest<GateCase>;

TEST_P(OutputGateTest, MatchesTheReference) {
  EXPECT_TRUE(all_close(run_gate(test_case(), target()), reference_result(run_gate),
                        test_case().group_size, target().name == "cuda" ? 4e-3 : 1e-5));
}

SAPWOOD_CASES_ON_FAST_TARGETS(OutputGateTest, kGateCases);

struct StreamsCase {
  std::string name;
  int streams;
  int rounds;
};

const StreamsCase kStreamsCases[] = {{"four", 4, 20}, {"three", 3, 1}, {"one", 1, 2}};
constexpr int kStreamWidth = 520;

Floats run_streams(const StreamsCase& test, const Target& target) {
  constexpr int kTokens = 11;
  Device device(target, {});
  StreamWeightsSpec spec{test.streams, test.rounds, 1e-3F};
  spec.scales = device->load_floats(noise(1, spec.logits(), 1, 2));
  spec.bases = device->load_floats(noise(2, spec.logits()));
  const auto weigh = device->bind_stream_weights(spec);
  const auto mix = device->bind_stream_mix(kStreamWidth);
  device->finish_loading();

  const auto input = [&](uint64_t seed, int columns) {
    return device.put_tensor(noise(seed, kTokens * columns, 2), DType::kF32, columns, 4);
  };
  const auto blank = [&](int columns) {
    return device.blank_tensor(DType::kF32, kTokens, columns);
  };
  const Tensor reading = blank(test.streams);
  const Tensor writing = blank(test.streams * (test.streams + 1));
  const Tensor streams = input(3, test.streams * kStreamWidth);
  const Tensor read = blank(kStreamWidth);
  weigh->run(input(4, spec.logits()), reading, writing);
  mix->run({.weights = reading, .streams = streams, .output = read});
  mix->run({writing, streams, input(5, kStreamWidth), streams});
  return read_all(device, {read, streams});
}

using StreamsTest = CaseTest<StreamsCase>;

TEST_P(StreamsTest, AreWeighedAndMixedInPlace) {
  EXPECT_TRUE(all_close(run_streams(test_case(), target()), reference_result(run_streams),
                        kStreamWidth, 1e-4));
}

SAPWOOD_CASES_ON_FAST_TARGETS(StreamsTest, kStreamsCases);

}  // namespace
}  // namespace sapwood
