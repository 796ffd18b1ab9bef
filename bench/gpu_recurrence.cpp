// Times one recurrent layer's convolution, scan and gate on the GPU, in a graph over several
// layers' states, so that none is found in L2. Bytes are those of reading and writing each row's
// state once. Drafts are verified and then taken in, as far as their last.
#include <cstdio>
#include <vector>

#include "gpu_fixture.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

constexpr int kLayers = 16;

// A tree is as below.
enum class Rows : uint8_t { kPlain, kChains, kTrees };
constexpr const char* kRowNames[] = {"tokens", "drafts in a chain", "drafts in a tree"};
// As Batch::skipped, for the parents -1, 0, 1, 0, 2, 1, 3, 4.
constexpr uint64_t kTreeSkips[] = {0, 0, 0, 0b11, 0b1, 0b111, 0b11011, 0b1011};

struct Workload {
  int rows;
  int row_tokens;
  Rows kind = Rows::kPlain;
};

constexpr Workload kWorkloads[] = {{1, 1},
                                   {16, 1},
                                   {256, 1},
                                   {1, 8192},
                                   {16, 512},
                                   {1, 4, Rows::kChains},
                                   {16, 4, Rows::kChains},
                                   {1, 8, Rows::kChains},
                                   {1, 16, Rows::kChains},
                                   {16, 2, Rows::kChains},
                                   {1, 8, Rows::kTrees},
                                   {16, 8, Rows::kTrees}};

class Bench {
 public:
  Bench(const RecurrenceSpec& spec, const Workload& work)
      : gpu_({work.rows, work.row_tokens, /*cached=*/1}, {}), spec_(spec) {
    const auto weights = [&](int count, float mean) {
      return gpu_->load_floats(
          WeightSource::from_noise("noise", {count}, {1, mean, 0.5F}).to_floats());
    };
    spec_.filter = weights(RecurrenceSpec::kTaps * spec.channels(), 0);
    spec_.filter_bias = weights(spec.channels(), 0);
    spec_.rates = spec_.skips = weights(spec.value_heads, 1);
    spec_.step_bias = weights(spec.step_width(), -3);
    op_ = gpu_->bind_recurrence(spec_);
    gate_ = gpu_->bind_output_gate(
        {OutputGateSpec::Kind::kSilu, spec.value_size, {weights(spec.value_width(), 1), 1e-6F}});
    gpu_->finish_loading();
    make_batch(work);
  }

  double layer_seconds() {
    const Tensor inputs = noise(spec_.channels() + spec_.step_width() + spec_.value_heads);
    const Tensor gates = noise(spec_.value_width());
    const Tensor output = noise(spec_.value_width());
    std::vector<std::pair<PlaneView, PlaneView>> layers(kLayers);
    std::ranges::generate(layers, [&] { return std::pair(pages(0), pages(1)); });
    const auto run_layers = [&](const Batch& batch, bool has_gate) {
      for (const auto& [tails, states] : layers) {
        op_->run({batch, 0, tails, states, inputs.column_range(0, spec_.channels()),
                  inputs.column_range(spec_.channels(), spec_.step_width()),
                  inputs.column_range(inputs.columns - spec_.value_heads, spec_.value_heads),
                  output});
        if (has_gate) {
          gate_->run(output, gates);
        }
      }
    };
    Batch kept = batch_;
    kept.shape.tentative = false;
    const auto enqueue = [&] {
      run_layers(batch_, /*has_gate=*/true);
      if (batch_.shape.tentative) {
        run_layers(kept, /*has_gate=*/false);
      }
    };
    return replay_seconds(*gpu_, enqueue) / kLayers;
  }

 private:
  Tensor noise(int columns) {
    const int64_t count = int64_t{batch_.shape.tokens} * columns;
    std::vector<uint16_t> block(std::min<int64_t>(count, 100002));
    WeightSource::from_noise("noise", {std::ssize(block)}, {2, 0, 1})
        .read_as(DType::kBF16, 0, std::ssize(block), block.data());
    uint16_t* data = gpu_.upload(block, count);
    gpu_.repeat(reinterpret_cast<std::byte*>(data), 2 * std::ssize(block), 2 * count);
    return Tensor::dense(data, DType::kBF16, batch_.shape.tokens, columns);
  }

  PlaneView pages(int plane) {
    const int64_t page_bytes = op_->planes()[plane].page_bytes;
    return {gpu_.allocate<std::byte>(batch_.shape.rows * page_bytes), page_bytes};
  }

  // No row is at position 0, so all read their states.
  void make_batch(const Workload& work) {
    batch_ = gpu_.make_batch();
    std::vector<int32_t> pages(work.rows);
    std::vector<int32_t> tips(work.rows);
    std::vector<uint64_t> skipped;
    for (int row = 0; row < work.rows; ++row) {
      pages[row] = row;
      tips[row] = (row + 1) * work.row_tokens - 1;
      skipped.insert(skipped.end(), std::begin(kTreeSkips), std::end(kTreeSkips));
    }
    batch_.shape.tentative = work.kind != Rows::kPlain;
    batch_.state = {.page_tables = gpu_.upload(pages), .slots = work.rows, .table_pages = 1};
    batch_.skipped = work.kind == Rows::kTrees ? gpu_.upload(skipped) : nullptr;
    batch_.positions = gpu_.upload(std::vector<int32_t>(batch_.shape.tokens, 1));
    batch_.sampled_tokens = gpu_.upload(tips);
  }

  GpuFixture gpu_;
  RecurrenceSpec spec_;
  std::unique_ptr<RecurrenceOp> op_;
  std::unique_ptr<OutputGateOp> gate_;
  Batch batch_;
};

int run() {
  if (const Status usable = cuda::probe(0); !usable) {
    std::fprintf(stderr, "%s\n", usable.error().message.c_str());
    return 1;
  }
  const std::pair<const char*, RecurrenceSpec> shapes[] = {
      {"Qwen3-Next", {RecurrenceRule::kGatedDelta, 16, 32, 128, 128}},
      {"Nemotron-H", {RecurrenceRule::kMamba2, 8, 128, 128, 64}},
      {"GLM-5.3-Flash", {RecurrenceRule::kChannelDelta, 64, 64, 128, 128, 0, 1e30F, -5}},
  };
  for (const auto& [name, spec] : shapes) {
    for (const Workload& work : kWorkloads) {
      const double seconds = Bench(spec, work).layer_seconds();
      const double bytes = 8.0 * work.rows * spec.value_width() * spec.key_size;
      std::printf("%-14s %4d rows of %4d %-18s %8.1f us %6.0f GB/s\n", name, work.rows,
                  work.row_tokens, kRowNames[static_cast<int>(work.kind)], seconds * 1e6,
                  bytes / seconds / 1e9);
      std::fflush(stdout);
    }
  }
  return 0;
}

}  // namespace
}  // namespace sapwood

int main() {
  return sapwood::run();
}
