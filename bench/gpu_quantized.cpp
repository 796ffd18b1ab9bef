// Times a layer's products in a quantized format on the GPU, beside the least time that the given
// ceilings allow. A graph runs several layers, so that their weights are never in the cache.
//
//   bench_gpu_quantized GB/S TFLOP/S FORMAT SHAPE TOKENS,...
//
// FORMAT is "bf16" or a name from format/named_formats.cpp. SHAPE is HIDDEN,INNER,QKV for a dense
// layer, or HIDDEN,INNER,EXPERTS,SLOTS for experts. TFLOP/S is the rate for bfloat16.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "backend/cuda/backend.h"
#include "format/named_formats.h"
#include "format/random_weight.h"
#include "ops/handover.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

struct Settings {
  double bytes_per_second;
  double flops;
  std::string format;
  std::vector<int> shape;
  int max_tokens;
};

class Bench {
 public:
  explicit Bench(Settings settings)
      : settings_(std::move(settings)),
        backend_(cuda::make_backend(
            {.max_rows = 1, .max_tokens = settings_.max_tokens, .context_tokens = 16})),
        norm_{backend_->load_floats(std::vector(hidden(), 1.0F)), 1e-6F} {
    for (int layer = 0; layer < (is_dense() ? 8 : 4); ++layer) {
      is_dense() ? load_dense() : load_experts();
    }
    const auto embedding = backend_->bind_embedding({backend_->load_matrix(
        {{WeightSource::from_noise("inputs", {settings_.max_tokens, hidden()}, {1, 0, 1})}})});
    backend_->finish_loading();
    layer_bytes_ = (weight_bytes() - 2.0 * settings_.max_tokens * hidden()) / layers();
    std::vector<TokenId> tokens(settings_.max_tokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    stream_ = tensor(DType::kF32, hidden());
    embedding->run(upload(tokens), stream_);
    qkv_ = tensor(DType::kBF16, is_dense() ? settings_.shape[2] : 8);
    inner_ = tensor(DType::kBF16, inner());
  }

  void run(int tokens) {
    std::printf("%-12s %5d tokens ", settings_.format.c_str(), tokens);
    is_dense() ? run_dense(tokens) : run_experts(tokens);
  }

 private:
  struct DenseLayer {
    std::unique_ptr<LinearOp> qkv, output, gate_up, down;
  };

  bool is_dense() const { return settings_.shape.size() == 3; }
  int hidden() const { return settings_.shape[0]; }
  int inner() const { return settings_.shape[1]; }
  int layers() const { return static_cast<int>(dense_.size() + experts_.size()); }

  double weight_bytes() const {
    const DeviceMemory memory = backend_->memory();
    int64_t bytes = memory.allocated_bytes;
    for (const MemoryUse& workspace : memory.workspaces) {
      bytes -= workspace.bytes;
    }
    return static_cast<double>(bytes);
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    const int64_t bytes = values.size() * sizeof(T);
    std::byte* staging = buffers_.emplace_back(backend_->allocate_staging(bytes)).get();
    std::memcpy(staging, values.data(), bytes);
    std::byte* target = buffers_.emplace_back(backend_->allocate(bytes)).get();
    backend_->upload(staging, target, bytes);
    return reinterpret_cast<T*>(target);
  }

  Tensor tensor(DType dtype, int columns) {
    const int64_t bytes = int64_t{settings_.max_tokens} * columns * element_bytes(dtype);
    return Tensor::dense(buffers_.emplace_back(backend_->allocate(bytes)).get(), dtype,
                         settings_.max_tokens, columns);
  }

  WeightSource weight(int outputs, int inputs) {
    return settings_.format == "bf16"
               ? WeightSource::from_noise("weight", {outputs, inputs},
                                          {random_(), 0, std::sqrt(3.0F / inputs)})
               : random_weight("weight", {outputs, inputs}, named_format(settings_.format),
                               random_());
  }

  void load_dense() {
    const auto bind = [&](const MatrixSpec& spec) {
      return backend_->bind_linear({backend_->load_matrix(spec), nullptr, settings_.max_tokens});
    };
    dense_.push_back({bind({{weight(settings_.shape[2], hidden())}}),
                      bind({{weight(hidden(), hidden())}}),
                      bind({{weight(inner(), hidden()), weight(inner(), hidden())}, Gate::kSilu}),
                      bind({{weight(hidden(), inner())}})});
    offer_handover(*dense_.back().gate_up, *dense_.back().down);
  }

  void load_experts() {
    ExpertsSpec spec{.slots = settings_.shape[3], .max_tokens = settings_.max_tokens};
    for (int expert = 0; expert < settings_.shape[2]; ++expert) {
      spec.experts.push_back(
          {{weight(inner(), hidden()), weight(inner(), hidden())}, weight(hidden(), inner())});
    }
    experts_.push_back(backend_->bind_experts(spec));
  }

  template <class Layer, class Run>
  double microseconds(const std::vector<Layer>& all, const Run& run) {
    return 1e6 * replay_seconds(*backend_, [&] { std::ranges::for_each(all, run); }) / layers();
  }

  void run_dense(int tokens) {
    const Tensor stream = stream_.row_range(0, tokens);
    const Tensor qkv = qkv_.row_range(0, tokens);
    const Tensor between = inner_.row_range(0, tokens);
    const std::vector<std::pair<const char*, std::function<void(const DenseLayer&)>>> parts{
        {"qkv", [&](const DenseLayer& layer) { layer.qkv->run({stream, norm_, qkv}); }},
        {"output",
         [&](const DenseLayer& layer) {
           layer.output->run({qkv.column_range(0, hidden()), {}, stream, true});
         }},
        {"gate+up", [&](const DenseLayer& layer) { layer.gate_up->run({stream, norm_, between}); }},
        {"down", [&](const DenseLayer& layer) { layer.down->run({between, {}, stream, true}); }},
    };
    for (const auto& [name, run] : parts) {
      std::printf(" %s %7.1f", name, microseconds(dense_, run));
    }
    const double time = microseconds(dense_, [&](const DenseLayer& layer) {
      for (const auto& [name, run] : parts) {
        run(layer);
      }
    });
    report(time, layer_bytes_,
           2.0 * tokens * hidden() * (settings_.shape[2] + hidden() + 3 * inner()));
  }

  void run_experts(int tokens) {
    const int slots = settings_.shape[3];
    std::vector<int32_t> all(settings_.shape[2]);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int32_t> chosen;
    for (int token = 0; token < tokens; ++token) {
      std::ranges::sample(all, std::back_inserter(chosen), slots, random_);
    }
    const Routing routing{upload(chosen), upload(std::vector(chosen.size(), 0.1F))};
    const Tensor stream = stream_.row_range(0, tokens);
    const double time = microseconds(
        experts_, [&](const auto& op) { op->run({stream, norm_, routing, stream, true}); });
    const auto in_use = static_cast<double>(std::set(chosen.begin(), chosen.end()).size());
    report(time, layer_bytes_ * in_use / settings_.shape[2],
           6.0 * tokens * slots * hidden() * inner());
  }

  void report(double microseconds, double bytes, double operations) const {
    const double floor =
        1e6 * std::max(bytes / settings_.bytes_per_second, operations / settings_.flops);
    std::printf(" layer %7.1f us, floor %7.1f, %4.0f GB/s, %4.0f TFLOP/s\n", microseconds, floor,
                bytes / microseconds / 1e3, operations / microseconds / 1e6);
    std::fflush(stdout);
  }

  Settings settings_;
  std::unique_ptr<Backend> backend_;
  Norm norm_;
  std::mt19937_64 random_;
  std::vector<Buffer> buffers_;
  std::vector<DenseLayer> dense_;
  std::vector<std::unique_ptr<ExpertsOp>> experts_;
  double layer_bytes_ = 0;
  Tensor stream_, qkv_, inner_;
};

std::vector<int> parse_numbers(const char* text) {
  std::vector<int> numbers;
  for (char* end = nullptr; end == nullptr || *end == ','; text = end + 1) {
    numbers.push_back(static_cast<int>(std::strtol(text, &end, 10)));
  }
  if (std::ranges::min(numbers) <= 0) {
    throw StartupError("expected positive numbers with commas between them");
  }
  return numbers;
}

}  // namespace
}  // namespace sapwood

int main(int count, char** arguments) try {
  using namespace sapwood;
  const std::vector<int> shape = count > 5 ? parse_numbers(arguments[4]) : std::vector<int>();
  if (shape.size() != 3 && shape.size() != 4) {
    throw StartupError(
        "usage: bench_gpu_quantized GB/S TFLOP/S FORMAT SHAPE TOKENS; see its source");
  }
  const std::string_view name = arguments[3];
  if (name != "bf16" && std::ranges::count(named_formats(), name, &NamedFormat::name) == 0) {
    throw StartupError("no format is called {}", name);
  }
  const std::vector<int> tokens = parse_numbers(arguments[5]);
  Bench bench({1e9 * std::strtod(arguments[1], nullptr), 1e12 * std::strtod(arguments[2], nullptr),
               arguments[3], shape, std::ranges::max(tokens)});
  for (const int batch : tokens) {
    bench.run(batch);
  }
} catch (const sapwood::StartupError& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
