// Times each op of a dense model's step on the GPU, beside the least time that the given ceilings
// allow. An op runs once for every layer in a graph, so that its weights are never in the cache.
//
//   bench_gpu_kernels GB/S TFLOP/S HIDDEN,INNER,HEADS,KV_HEADS,HEAD,LAYERS,VOCABULARY BATCH...
//
// A batch is ROWS,TOKENS,CACHED: so many rows, each feeding TOKENS after CACHED positions. Among
// the batches, these words apply to the ones that follow: `fp8-cache`, `deterministic`,
// `attention-only`, and `shared:TOKENS` for a prefix that all rows have in common.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "gpu_fixture.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

struct Ceilings {
  double bytes_per_second;
  double flops;
};

struct ModelShape {
  int hidden, inner, heads, kv_heads, head_size, layers, vocabulary;
};

struct Options {
  BackendOptions backend;
  bool attention_only = false;
  int shared_tokens = 0;
};

struct Projection {
  std::unique_ptr<LinearOp> op;
  double weights = 0;
};

struct Layer {
  Projection qkv, output, gate_up, down;
  PlaneView keys, values;
};

class Bench {
 public:
  Bench(Ceilings ceilings, ModelShape model, BatchSize size, const Options& options)
      : ceilings_(ceilings),
        model_(model),
        size_(size),
        options_(options),
        gpu_(size, options.backend) {
    load();
    make_batch();
    fill_cache();
  }

  void run() {
    const double tokens = size_.tokens();
    const auto product = [&](const char* name, Projection Layer::* member,
                             const LinearArguments& arguments) {
      const double weights = (layers_[0].*member).weights;
      return Part{name, 2 * weights, 2 * weights * tokens,
                  [=](const Layer& layer) { (layer.*member).op->run(arguments); }};
    };
    const double seen = size_.cached + (size_.row_tokens + 1) / 2.0;
    const double read_tokens = 1.0 * size_.rows * (size_.cached + size_.row_tokens) -
                               (size_.rows - 1.0) * std::min(options_.shared_tokens, size_.cached);
    const std::vector<Part> parts{
        product("norm + qkv", &Layer::qkv, {stream_, norm_, qkv_}),
        {"attention", 2 * read_tokens * layers_[0].keys.page_bytes / kPageTokens,
         4 * tokens * seen * attended_.columns, [&](const Layer& layer) { attend(layer, batch_); }},
        product("output + sum", &Layer::output, {attended_, {}, stream_, true}),
        product("norm + gate, up", &Layer::gate_up, {stream_, norm_, inner_}),
        product("down + sum", &Layer::down, {inner_, {}, stream_, true}),
    };
    if (options_.attention_only) {
      const Part& part = parts[1];
      report(part.name, floor_of(part.bytes, part.flops), time_layers(part.run));
      return;
    }
    double layer_floor = 0;
    for (const Part& part : parts) {
      layer_floor += floor_of(part.bytes, part.flops);
      report(part.name, floor_of(part.bytes, part.flops), time_layers(part.run));
    }
    report("whole layer", layer_floor, time_layers([&](const Layer& layer) {
             for (const Part& part : parts) {
               part.run(layer);
             }
           }));
    const LinearArguments last_rows{stream_.row_range(0, size_.rows), norm_, logits_};
    report("norm + head", floor_of(2 * head_.weights, 2 * head_.weights * size_.rows),
           replay_seconds(*gpu_, [&] { head_.op->run(last_rows); }));
    time_sampling("greedy", {.temperature = 0});
    time_sampling("top-k 20, top-p", {.top_k = 20, .top_p = 0.9F});
    time_sampling("top-p", {.top_p = 0.9F});
  }

 private:
  struct Part {
    const char* name;
    double bytes;
    double flops;
    std::function<void(const Layer&)> run;
  };

  std::shared_ptr<const Matrix> matrix(int outputs, int inputs, Gate gate) {
    MatrixSpec spec{.gate = gate};
    while (spec.parts.size() < (gate == Gate::kNone ? 1 : 2)) {
      spec.parts.push_back(WeightSource::from_noise("weight", {outputs, inputs},
                                                    {++seed_, 0, std::sqrt(3.0F / inputs)}));
    }
    return gpu_->load_matrix(spec);
  }

  Projection projection(int outputs, int inputs, Gate gate = Gate::kNone) {
    return {gpu_->bind_linear({matrix(outputs, inputs, gate), nullptr, size_.tokens()}),
            (gate == Gate::kNone ? 1.0 : 2.0) * outputs * inputs};
  }

  void load() {
    const auto [hidden, inner, heads, kv_heads, head_size, layers, vocabulary] = model_;
    const AttentionSpec spec{heads, kv_heads, head_size, head_size,
                             1 / std::sqrt(1.0F * head_size)};
    attention_ = gpu_->bind_attention(spec);
    rotary_ = gpu_->bind_rotary({std::vector(head_size / 2, 0.01F)});
    step_ops_ = gpu_->bind_step_ops({vocabulary, size_.rows});
    embedding_ = gpu_->bind_embedding({matrix(vocabulary, hidden, Gate::kNone)});
    norm_ = {gpu_->load_floats(std::vector(hidden, 1.0F)), 1e-6F};
    head_ = projection(vocabulary, hidden);
    const int64_t page_bytes = attention_->planes()[0].page_bytes;
    const auto plane = [&] {
      return PlaneView{gpu_.allocate<std::byte>(page_bytes * size_.rows * size_.row_pages()),
                       page_bytes};
    };
    for (int index = 0; index < layers; ++index) {
      layers_.push_back({projection(spec.qkv_size(), hidden), projection(hidden, heads * head_size),
                         projection(inner, hidden, Gate::kSilu), projection(hidden, inner), plane(),
                         plane()});
    }
    gpu_->finish_loading();
    stream_ = gpu_.zeros(DType::kF32, size_.tokens(), hidden);
    angles_ = gpu_.zeros(DType::kF32, size_.tokens(), head_size);
    qkv_ = gpu_.zeros(DType::kBF16, size_.tokens(), spec.qkv_size());
    attended_ = gpu_.zeros(DType::kBF16, size_.tokens(), heads * head_size);
    inner_ = gpu_.zeros(DType::kBF16, size_.tokens(), inner);
    logits_ = gpu_.zeros(DType::kF32, size_.rows, vocabulary);
  }

  void make_batch() {
    std::vector<TokenId> tokens(size_.tokens());
    std::ranges::generate(tokens, [&] { return mix_bits(++seed_) % model_.vocabulary; });
    batch_ = gpu_.make_batch(options_.shared_tokens);
    batch_.fed_tokens = gpu_.upload(tokens);
    step_ops_->begin(batch_);
    embedding_->run(batch_.tokens, stream_);
    rotary_->run(batch_, angles_);
  }

  void fill_cache() {
    layers_[0].qkv.op->run({stream_, norm_, qkv_});
    const int64_t plane_bytes = layers_[0].keys.page_bytes * size_.rows * size_.row_pages();
    for (const Layer& layer : layers_) {
      for (std::byte* plane : {layer.keys.data, layer.values.data}) {
        const int64_t filled = std::min(plane_bytes, int64_t{2} * qkv_.rows * qkv_.columns);
        gpu_->copy(qkv_.data, plane, filled);
        gpu_.repeat(plane, filled, plane_bytes);
      }
    }
  }

  void attend(const Layer& layer, const Batch& batch) const {
    attention_->run({batch, 0, layer.keys, layer.values, angles_, qkv_, attended_});
  }

  void time_sampling(const char* name, const Sampling& sampling) {
    std::vector<SampledRow> rows(size_.rows);
    for (int row = 0; row < size_.rows; ++row) {
      rows[row] = {row, sampling};
    }
    Batch batch = batch_;
    batch.sampled = gpu_.upload(rows);
    report(name, floor_of(4.0 * size_.rows * model_.vocabulary, 0),
           time_layers([&](const Layer&) { step_ops_->sample(batch, logits_, batch.tokens); }));
  }

  double time_layers(const std::function<void(const Layer&)>& run) {
    return replay_seconds(*gpu_, [&] { std::ranges::for_each(layers_, run); }) / model_.layers;
  }

  double floor_of(double bytes, double flops) const {
    return std::max(bytes / ceilings_.bytes_per_second, flops / ceilings_.flops);
  }

  void report(const char* name, double floor, double seconds) const {
    std::printf("%4d x %5d after %5d  %-16s %9.1f us  floor %9.1f us  %3.0f%%\n", size_.rows,
                size_.row_tokens, size_.cached, name, 1e6 * seconds, 1e6 * floor,
                100 * floor / seconds);
  }

  Ceilings ceilings_;
  ModelShape model_;
  BatchSize size_;
  Options options_;
  GpuFixture gpu_;
  uint64_t seed_ = 0;
  std::unique_ptr<EmbeddingOp> embedding_;
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<AttentionOp> attention_;
  std::unique_ptr<StepOps> step_ops_;
  Norm norm_;
  Projection head_;
  std::vector<Layer> layers_;
  Batch batch_;
  Tensor stream_, angles_, qkv_, attended_, inner_, logits_;
};

}  // namespace
}  // namespace sapwood

int main(int count, char** arguments) try {
  using namespace sapwood;
  if (count < 5) {
    throw StartupError("usage: bench_gpu_kernels GB/S TFLOP/S MODEL BATCH...; see its source");
  }
  const Ceilings ceilings{1e9 * std::strtod(arguments[1], nullptr),
                          1e12 * std::strtod(arguments[2], nullptr)};
  const std::vector<int> model = parse_numbers(arguments[3], 7);
  Options options;
  for (int index = 4; index < count; ++index) {
    if (const std::string_view word = arguments[index]; word == "fp8-cache") {
      options.backend.cache_code = CacheCode::kE4M3;
    } else if (word == "deterministic") {
      options.backend.deterministic = true;
    } else if (word == "attention-only") {
      options.attention_only = true;
    } else if (word.starts_with("shared:")) {
      options.shared_tokens = parse_numbers(std::strchr(arguments[index], ':') + 1, 1)[0];
    } else {
      const std::vector<int> batch = parse_numbers(arguments[index], 3);
      Bench(ceilings, {model[0], model[1], model[2], model[3], model[4], model[5], model[6]},
            {batch[0], batch[1], batch[2]}, options)
          .run();
    }
  }
} catch (const sapwood::StartupError& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
