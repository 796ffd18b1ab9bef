// Times one recurrent layer's convolution, scan and gate on the GPU, in a graph over several
// layers' states, so that none is found in L2. Bytes are those of reading and writing each row's
// state once.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

#include "backend/cuda/backend.h"

namespace sapwood {
namespace {

constexpr int kLayers = 16;
constexpr int kRepeats = 10;

class Bench {
 public:
  Bench(RecurrenceSpec spec, int rows, int row_tokens)
      : backend_(cuda::make_backend(
            {.max_rows = rows, .max_tokens = rows * row_tokens, .context_tokens = 16})) {
    const auto weights = [&](int count, float mean) {
      return backend_->load_floats(
          WeightSource::from_noise("noise", {count}, {1, mean, 0.5F}).to_floats());
    };
    spec.filter = weights(RecurrenceSpec::kTaps * spec.channels(), 0);
    spec.filter_bias = weights(spec.channels(), 0);
    spec.rates = spec.skips = weights(spec.value_heads, 1);
    spec.step_bias = weights(spec.step_width(), -3);
    spec_ = spec;
    op_ = backend_->bind_recurrence(spec);
    gate_ = backend_->bind_output_gate(
        {OutputGateSpec::Kind::kSilu, spec.value_size, {weights(spec.value_width(), 1), 1e-6F}});
    backend_->finish_loading();
    make_batch(rows, row_tokens);
  }

  double layer_seconds() {
    const Tensor inputs = noise(spec_.channels() + spec_.step_width() + spec_.value_heads);
    const Tensor gates = noise(spec_.value_width());
    const Tensor output = noise(spec_.value_width());
    std::vector<RecurrenceArguments> layers;
    layers.reserve(kLayers);
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.push_back({batch_, 0, pages(0), pages(1), inputs.column_range(0, spec_.channels()),
                        inputs.column_range(spec_.channels(), spec_.step_width()),
                        inputs.column_range(inputs.columns - spec_.value_heads, spec_.value_heads),
                        output});
    }
    const auto graph = backend_->capture([&] {
      for (const RecurrenceArguments& layer : layers) {
        op_->run(layer);
        gate_->run(output, gates);
      }
    });
    const auto fence = backend_->make_fence();
    const auto replay = [&](int count) {
      for (; count > 0; --count) {
        graph();
      }
      fence->place();
      fence->wait();
      return std::chrono::steady_clock::now();
    };
    const auto start = replay(2);
    return std::chrono::duration<double>(replay(kRepeats) - start).count() / (kRepeats * kLayers);
  }

 private:
  template <class T>
  T* upload(const std::vector<T>& values) {
    const int64_t bytes = values.size() * sizeof(T);
    std::byte* staging = buffers_.emplace_back(backend_->allocate_staging(bytes)).get();
    std::byte* target = buffers_.emplace_back(backend_->allocate(bytes)).get();
    std::memcpy(staging, values.data(), bytes);
    backend_->upload(staging, target, bytes);
    return reinterpret_cast<T*>(target);
  }

  // One block of noise is repeated.
  Tensor noise(int columns) {
    std::vector<uint16_t> block(1000002);
    WeightSource::from_noise("noise", {std::ssize(block)}, {2, 0, 1})
        .read_as(DType::kBF16, 0, std::ssize(block), block.data());
    const uint16_t* source = upload(block);
    const int64_t block_bytes = 2 * std::ssize(block);
    const int64_t bytes = round_up(int64_t{2} * batch_.shape.tokens * columns, block_bytes);
    std::byte* data = buffers_.emplace_back(backend_->allocate(bytes)).get();
    for (int64_t filled = 0; filled < bytes; filled += block_bytes) {
      backend_->copy(source, data + filled, block_bytes);
    }
    return Tensor::dense(data, DType::kBF16, batch_.shape.tokens, columns);
  }

  PlaneView pages(int plane) {
    const int64_t page_bytes = op_->planes()[plane].page_bytes;
    return {buffers_.emplace_back(backend_->allocate(batch_.shape.rows * page_bytes)).get(),
            page_bytes};
  }

  // No row is at position 0, so all read their states.
  void make_batch(int rows, int row_tokens) {
    std::vector<BatchRow> placed(rows);
    std::vector<int32_t> pages(rows);
    for (int row = 0; row < rows; ++row) {
      placed[row] = {row, row * row_tokens, row_tokens, 1};
      pages[row] = row;
    }
    batch_ = {.shape = {rows, rows * row_tokens, row_tokens == 1 ? rows : 0, row_tokens},
              .state = {.page_tables = upload(pages), .slots = rows, .table_pages = 1},
              .rows = upload(placed),
              .positions = upload(std::vector<int32_t>(rows * row_tokens, 1))};
  }

  std::unique_ptr<Backend> backend_;
  RecurrenceSpec spec_;
  std::unique_ptr<RecurrenceOp> op_;
  std::unique_ptr<OutputGateOp> gate_;
  std::vector<Buffer> buffers_;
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
    for (const auto& [rows, tokens] : {std::pair{1, 1}, {16, 1}, {256, 1}, {1, 8192}, {16, 512}}) {
      const double seconds = Bench(spec, rows, tokens).layer_seconds();
      const double bytes = 8.0 * rows * spec.value_width() * spec.key_size;
      std::printf("%-14s %4d rows of %4d tokens %8.1f us %6.0f GB/s\n", name, rows, tokens,
                  seconds * 1e6, bytes / seconds / 1e9);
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
