// Times the ops of latent attention on the GPU. Each runs in a graph over several layers' caches,
// so that none finds its rows in L2.
//
//   bench_gpu_latent HEADS,ROWS,TOKENS,CACHED,TOP,FP8...
//
// So many rows each feed TOKENS after CACHED positions, and attend to TOP of them, or to all if
// that is 0. FP8 is 1 for a packed cache. Bytes are those that an op must read and write; a copy of
// the step's rows is timed beside the cache write.
#include <algorithm>
#include <cstdio>
#include <vector>

#include "gpu_fixture.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

constexpr int kLayers = 4;
constexpr int kLatent = 512;
constexpr int kRotary = 64;
constexpr int kRow = kLatent + kRotary;
constexpr int kHead = 128;
constexpr int kIndexHeads = 64;

struct Workload : BatchSize {
  int heads, top, fp8;
};

struct Layer {
  std::unique_ptr<HeadProductOp> absorb, expand;
  PlaneView latents, index_keys;
  Tensor rows, copies;
};

class Bench {
 public:
  explicit Bench(Workload size)
      : size_(size),
        gpu_(size, {.cache_code = size.fp8 != 0 ? CacheCode::kE4M3 : CacheCode::kNone}) {
    load();
    make_batch();
  }

  void run() {
    const int tokens = size_.tokens();
    const Tensor heads = noise(DType::kBF16, tokens, size_.heads * kHead);
    const Tensor latents = noise(DType::kBF16, tokens, size_.heads * kLatent);
    const Tensor rotary = noise(DType::kBF16, tokens, size_.heads * kRotary);
    const double row_bytes = 2.0 * tokens * kRow;
    time("copy", 2 * row_bytes, 0, [&](const Layer& layer) {
      gpu_->copy(layer.rows.data, layer.copies.data, static_cast<int64_t>(row_bytes));
    });
    const double cached_bytes = 1.0 * attention_->plane().page_bytes / kPageTokens;
    time("cache write", row_bytes + tokens * cached_bytes, 0, [&](const Layer& layer) {
      attention_->run(LatentCacheArguments{batch_, 0, layer.latents, angles_, layer.rows});
    });
    const double weights = 1.0 * size_.heads * kHead * kLatent;
    const double product_bytes = 2 * (weights + 1.0 * tokens * size_.heads * (kHead + kLatent));
    time("absorb", product_bytes, 2 * weights * tokens,
         [&](const Layer& layer) { layer.absorb->run(heads, latents); });
    const Tensor selection = size_.top > 0 ? time_indexer() : Tensor();

    double attended = 0;
    for (int offset = 0; offset < size_.row_tokens; ++offset) {
      attended += 1.0 * size_.rows * sparsity().attended(size_.cached + offset);
    }
    const double distinct =
        std::min(attended, 1.0 * size_.rows * (size_.cached + size_.row_tokens));
    const auto attend = [&](const Layer& layer) {
      attention_->run(
          LatentAttentionArguments{batch_, 0, layer.latents, selection, rotary, latents});
    };
    time("attention", distinct * cached_bytes, 2 * attended * size_.heads * (kRow + kLatent),
         attend);
    time("expand", product_bytes, 2 * weights * tokens,
         [&](const Layer& layer) { layer.expand->run(latents, heads); });
  }

 private:
  Sparsity sparsity() const { return {size_.top}; }

  // One block of noise is repeated.
  Tensor noise(DType dtype, int rows, int columns) {
    constexpr int64_t kBlock = 8 * 100003;
    const int64_t bytes = int64_t{rows} * columns * element_bytes(dtype);
    std::vector<std::byte> block(std::min(bytes, kBlock * element_bytes(dtype)));
    WeightSource::from_noise("noise", {kBlock}, {++seed_, 0, 1})
        .read_as(dtype, 0, block.size() / element_bytes(dtype), block.data());
    std::byte* data = gpu_.upload(block, bytes);
    gpu_.repeat(data, std::ssize(block), bytes);
    return Tensor::dense(data, dtype, rows, columns);
  }

  std::unique_ptr<HeadProductOp> head_product(int outputs, int inputs) {
    MatrixSpec spec;
    while (std::ssize(spec.parts) < size_.heads) {
      spec.parts.push_back(
          WeightSource::from_noise("weight", {outputs, inputs}, {++seed_, 0, 0.1F}));
    }
    return gpu_->bind_head_product(spec);
  }

  void load() {
    const Norm norm{gpu_->load_floats(std::vector(kLatent, 1.0F)), 1e-6F};
    attention_ =
        gpu_->bind_latent_attention({size_.heads, kLatent, kRotary, 0.1F, norm, sparsity()});
    indexer_ = gpu_->bind_indexer({kIndexHeads, kHead, kRotary, sparsity(), norm, norm.scale});
    rotary_ = gpu_->bind_rotary({std::vector(kRotary / 2, 0.01F)});
    step_ops_ = gpu_->bind_step_ops({32, size_.rows});
    // As packed rows, noise has codes and scales of every kind, which cost no more than real ones.
    const auto plane = [&](const Plane& layout) {
      const Tensor pages = noise(DType::kBF16, size_.rows * size_.row_pages(),
                                 static_cast<int>(layout.page_bytes / 2));
      return PlaneView{pages.row(0), layout.page_bytes};
    };
    for (int index = 0; index < kLayers; ++index) {
      layers_.push_back({head_product(kLatent, kHead), head_product(kHead, kLatent),
                         plane(attention_->plane()), plane(indexer_->planes().front()),
                         noise(DType::kBF16, size_.tokens(), kRow),
                         noise(DType::kBF16, size_.tokens(), kRow)});
    }
    gpu_->finish_loading();
  }

  void make_batch() {
    batch_ = gpu_.make_batch();
    angles_ = noise(DType::kF32, size_.tokens(), kRotary);
    step_ops_->begin(batch_);
    rotary_->run(batch_, angles_);
  }

  // Returns what it chose.
  Tensor time_indexer() {
    const int tokens = size_.tokens();
    IndexerArguments arguments{.batch = batch_,
                               .angles = angles_,
                               .keys = noise(DType::kF32, tokens, kHead),
                               .weights = noise(DType::kF32, tokens, kIndexHeads),
                               .queries = noise(DType::kBF16, tokens, kIndexHeads * kHead),
                               .selection = gpu_.zeros(DType::kI32, tokens, size_.top)};
    const double seen = size_.cached + (size_.row_tokens + 1) / 2.0;
    time("indexer", 1.0 * size_.rows * size_.row_pages() * layers_[0].index_keys.page_bytes,
         2 * seen * tokens * kIndexHeads * kHead, [&](const Layer& layer) {
           arguments.key_plane = layer.index_keys;
           indexer_->run(arguments);
         });
    return arguments.selection;
  }

  void time(const char* name, double bytes, double flops,
            const std::function<void(const Layer&)>& run) {
    const auto all_rounds = [&] {
      for (int round = 0; round < kRounds; ++round) {
        std::ranges::for_each(layers_, run);
      }
    };
    const double seconds = replay_seconds(*gpu_, all_rounds) / (kRounds * kLayers);
    std::printf(
        "%3d heads, %3d x %5d after %6d, top %4d, %s  %-12s %9.1f us %5.0f GB/s %4.0f TFLOP/s\n",
        size_.heads, size_.rows, size_.row_tokens, size_.cached, size_.top,
        size_.fp8 != 0 ? " fp8" : "bf16", name, 1e6 * seconds, 1e-9 * bytes / seconds,
        1e-12 * flops / seconds);
  }

  static constexpr int kRounds = 3;

  Workload size_;
  GpuFixture gpu_;
  uint64_t seed_ = 0;
  std::unique_ptr<LatentAttentionOp> attention_;
  std::unique_ptr<IndexerOp> indexer_;
  std::unique_ptr<RotaryOp> rotary_;
  std::unique_ptr<StepOps> step_ops_;
  std::vector<Layer> layers_;
  Batch batch_;
  Tensor angles_;
};

Workload parse_workload(const char* text) {
  const std::vector<int> numbers = parse_numbers(text, 6);
  if (std::min({numbers[0], numbers[1], numbers[2]}) == 0) {
    throw StartupError("HEADS, ROWS and TOKENS must be positive");
  }
  return {{numbers[1], numbers[2], numbers[3]}, numbers[0], numbers[4], numbers[5]};
}

}  // namespace
}  // namespace sapwood

int main(int count, char** arguments) try {
  using namespace sapwood;
  if (count < 2) {
    throw StartupError(
        "usage: bench_gpu_latent HEADS,ROWS,TOKENS,CACHED,TOP,FP8...; see its source");
  }
  for (int index = 1; index < count; ++index) {
    Bench(parse_workload(arguments[index])).run();
  }
} catch (const sapwood::StartupError& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
