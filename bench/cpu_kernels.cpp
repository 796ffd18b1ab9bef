// Times the CPU's products and attention at the shapes of SmolLM2-1.7B, out of cache.
//
//     [SAPWOOD_CPU_ISA=avx2] bench_cpu_kernels [THREADS [FORMAT...]]
//
// Given names of weight formats, such as q4_k or bf16, it times only the products, in each of them.
// One thread is timed by its own clock, so that other work on the machine disturbs it less.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <numeric>
#include <vector>

#include "backend/cpu/backend.h"
#include "base/strings.h"
#include "format/named_formats.h"
#include "format/random_weight.h"

namespace sapwood {
namespace {

constexpr int kWidth = 2048;
constexpr int kHidden = 8192;
constexpr int kMaxTokens = 512;
constexpr int kPageTokens = 16;
constexpr int64_t kColdBytes = 400 << 20;  // more than a last-level cache holds

WeightSource make_weight(const std::string& format, int outputs, int inputs) {
  if (format != "bf16") {
    return random_weight(format, {outputs, inputs}, named_format(format), 1);
  }
  const auto fill = [](int64_t, std::span<std::byte> out) {
    std::memset(out.data(), 0x3c, out.size());
  };
  return {format, DType::kBF16, {outputs, inputs}, fill};
}

// The information in a row, which is about what a checkpoint stores.
double row_bytes(const WeightSource& weight) {
  if (!weight.quantized) {
    return 2.0 * weight.columns();
  }
  double bits = 0;
  for (const Field field : kFields) {
    const Grid grid = weight.quantized->format.grid(field);
    bits += grid.blocks(weight.columns()) * element_bits(grid.element);
  }
  return bits / 8;
}

class Bench {
 public:
  explicit Bench(int threads)
      : options_{
            .max_rows = 64, .max_tokens = kMaxTokens, .context_tokens = 8192, .threads = threads} {}

  void run(std::vector<std::string> formats) {
    std::puts(cpu::make_backend(options_)->description().c_str());
    const bool runs_all = formats.empty();
    if (runs_all) {
      formats = {"bf16", "q8_0", "q4_k", "fp8_block"};
    }
    for (const std::string& format : formats) {
      linear(format, "gate and up", kWidth, kHidden, Gate::kSilu);
      linear(format, "down", kHidden, kWidth, Gate::kNone);
    }
    if (!runs_all) {
      return;
    }
    attention({32, 32, 64, 64, 0.125F}, 16, 160, 1);
    attention({32, 8, 128, 128, 0.09F}, 1, 8000, 1);
    attention({32, 32, 64, 64, 0.125F}, 1, 0, 512);
    attention({32, 8, 128, 128, 0.09F}, 1, 7744, 256);
  }

 private:
  // The fastest of a few passes over all layers.
  void report(const std::string& name, int layers, double layer_bytes, double layer_flops,
              const std::function<void(int)>& run_layer) const {
    const auto now = [&] {
      timespec time = {};
      clock_gettime(options_.threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
      return time.tv_sec + time.tv_nsec * 1e-9;
    };
    const int timed_layers = std::clamp(static_cast<int>(2e10 / layer_flops), 1, layers);
    double seconds = INFINITY;
    for (int pass = 0; pass < 4; ++pass) {
      const double start = now();
      for (int layer = 0; layer < timed_layers; ++layer) {
        run_layer((pass * timed_layers + layer) % layers);
      }
      seconds = std::min(seconds, (now() - start) / timed_layers);
    }
    std::printf("%-52s %9.1f us %7.1f GB/s %8.0f GFLOP/s\n", name.c_str(), seconds * 1e6,
                layer_bytes / seconds * 1e-9, layer_flops / seconds * 1e-9);
  }

  Tensor activations(Backend& backend, int rows, int columns, RandomFill fill = {1, 0, 1}) {
    const int64_t count = int64_t{rows} * columns;
    void* data = buffers_.emplace_back(backend.allocate(count * sizeof(float))).get();
    WeightSource::from_noise("activations", {count}, fill).read_as(DType::kF32, 0, count, data);
    return Tensor::dense(data, DType::kF32, rows, columns);
  }

  void linear(const std::string& format, const char* name, int inputs, int outputs, Gate gate) {
    const auto backend = cpu::make_backend(options_);
    MatrixSpec spec = {.gate = gate};
    spec.parts.assign(gate == Gate::kNone ? 1 : 2, make_weight(format, outputs, inputs));
    const double bytes = spec.rows() * row_bytes(spec.parts[0]);
    const double row_flops = 2.0 * spec.rows() * inputs;
    std::vector<std::unique_ptr<LinearOp>> layers(kColdBytes / bytes);
    for (auto& layer : layers) {
      layer = backend->bind_linear({backend->load_matrix(spec), nullptr, kMaxTokens});
    }
    backend->finish_loading();
    for (const int rows : {1, 4, 16, 64, kMaxTokens}) {
      const LinearArguments arguments = {.input = activations(*backend, rows, inputs),
                                         .output = activations(*backend, rows, outputs),
                                         .accumulate = gate == Gate::kNone};
      report(sapwood::format("{} {}, {} rows", format, name, rows), layers.size(), bytes,
             row_flops * rows, [&](int layer) { layers[layer]->run(arguments); });
    }
  }

  void attention(const AttentionSpec& spec, int rows, int cached, int fed) {
    const auto backend = cpu::make_backend(options_);
    const auto op = backend->bind_attention(spec);
    backend->finish_loading();

    const int table_pages = ceil_div(cached + fed, kPageTokens);
    std::vector<int32_t> pages(int64_t{rows} * table_pages);
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<BatchRow> batch_rows;
    std::vector<int32_t> positions;
    std::vector<int32_t> slots;
    for (int row = 0; row < rows; ++row) {
      batch_rows.push_back({row, row * fed, fed, cached});
      for (int offset = 0; offset < fed; ++offset) {
        positions.push_back(cached + offset);
        slots.push_back(row);
      }
    }
    const Batch batch = {.shape = {rows, rows * fed, fed == 1 ? rows : 0, fed},
                         .state = {nullptr, nullptr, pages.data(), rows, table_pages},
                         .rows = batch_rows.data(),
                         .positions = positions.data(),
                         .token_slots = slots.data()};

    const int64_t page_bytes = op->planes()[0].page_bytes;
    const int64_t plane_bytes = page_bytes * pages.size();
    const Buffer cache = backend->allocate(kColdBytes);
    std::memset(cache.get(), 0x3c, kColdBytes);
    const Tensor qkv = activations(*backend, rows * fed, spec.qkv_size());
    const Tensor output = activations(*backend, rows * fed, spec.query_heads * spec.head_size);
    const Tensor angles = activations(*backend, rows * fed, spec.rotary_size, {1, 0.707F, 0});
    report(sapwood::format("attention {}/{} x {}, {} rows of {} after {}", spec.query_heads,
                           spec.kv_heads, spec.head_size, rows, fed, cached),
           kColdBytes / plane_bytes / 2, 2.0 * plane_bytes,
           4.0 * output.rows * output.columns * (cached + fed / 2.0), [&](int layer) {
             std::byte* keys = cache.get() + 2 * plane_bytes * layer;
             op->run({batch,
                      0,
                      {keys, page_bytes},
                      {keys + plane_bytes, page_bytes},
                      angles,
                      qkv,
                      output});
           });
  }

  BackendOptions options_;
  std::vector<Buffer> buffers_;
};

}  // namespace
}  // namespace sapwood

int main(int count, char** arguments) {
  sapwood::Bench(count > 1 ? std::atoi(arguments[1]) : 0)
      .run({arguments + std::min(count, 2), arguments + count});
}
