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
#include <cstring>
#include <vector>

#include "backend/cuda/backend.h"
#include "replay_time.h"

namespace sapwood {
namespace {

constexpr int kPageTokens = 16;
constexpr int kLayers = 4;
constexpr int kLatent = 512;
constexpr int kRotary = 64;
constexpr int kRow = kLatent + kRotary;
constexpr int kHead = 128;
constexpr int kIndexHeads = 64;

struct Workload {
  int heads, rows, row_tokens, cached, top, fp8;

  int tokens() const { return rows * row_tokens; }
  int row_pages() const { return ceil_div(cached + row_tokens, kPageTokens); }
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
        backend_(cuda::make_backend(
            {.page_tokens = kPageTokens,
             .max_rows = size.rows,
             .max_tokens = size.tokens(),
             .context_tokens = size.cached + size.row_tokens,
             .cache_code = size.fp8 != 0 ? CacheCode::kE4M3 : CacheCode::kNone})) {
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
      backend_->copy(layer.rows.data, layer.copies.data, static_cast<int64_t>(row_bytes));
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

  template <class T>
  T* allocate(int64_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(backend_->allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* upload(const std::vector<T>& values, int64_t room = 0) {
    const int64_t bytes = values.size() * sizeof(T);
    std::byte* staging = buffers_.emplace_back(backend_->allocate_staging(bytes)).get();
    std::memcpy(staging, values.data(), bytes);
    T* target = allocate<T>(std::max<int64_t>(room, values.size()));
    backend_->upload(staging, target, bytes);
    return target;
  }

  // Zeros would let the GPU run faster than real values do. One block of noise is repeated.
  Tensor noise(DType dtype, int rows, int columns) {
    constexpr int64_t kBlock = 8 * 100003;
    const int64_t bytes = int64_t{rows} * columns * element_bytes(dtype);
    std::vector<std::byte> block(std::min(bytes, kBlock * element_bytes(dtype)));
    WeightSource::from_noise("noise", {kBlock}, {++seed_, 0, 1})
        .read_as(dtype, 0, block.size() / element_bytes(dtype), block.data());
    std::byte* data = upload(block, bytes);
    for (auto filled = std::ssize(block); filled < bytes; filled *= 2) {
      backend_->copy(data, data + filled, std::min(filled, bytes - filled));
    }
    return Tensor::dense(data, dtype, rows, columns);
  }

  std::unique_ptr<HeadProductOp> head_product(int outputs, int inputs) {
    MatrixSpec spec;
    while (std::ssize(spec.parts) < size_.heads) {
      spec.parts.push_back(
          WeightSource::from_noise("weight", {outputs, inputs}, {++seed_, 0, 0.1F}));
    }
    return backend_->bind_head_product(spec);
  }

  void load() {
    const Norm norm{backend_->load_floats(std::vector(kLatent, 1.0F)), 1e-6F};
    attention_ =
        backend_->bind_latent_attention({size_.heads, kLatent, kRotary, 0.1F, norm, sparsity()});
    indexer_ = backend_->bind_indexer({kIndexHeads, kHead, kRotary, sparsity(), norm, norm.scale});
    rotary_ = backend_->bind_rotary({std::vector(kRotary / 2, 0.01F)});
    step_ops_ = backend_->bind_step_ops({32, size_.rows});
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
    backend_->finish_loading();
  }

  void make_batch() {
    std::vector<BatchRow> rows(size_.rows);
    for (int row = 0; row < size_.rows; ++row) {
      rows[row] = {row, row * size_.row_tokens, size_.row_tokens, size_.cached};
    }
    std::vector<int32_t> pages(size_.rows * size_.row_pages());
    for (size_t index = 0; index < pages.size(); ++index) {
      pages[index] = static_cast<int32_t>(index);
      std::swap(pages[index], pages[random_bits(1, index) % (index + 1)]);
    }
    const auto integers = [&] { return allocate<int32_t>(size_.tokens()); };
    batch_ = {
        .shape = {size_.rows, size_.tokens(), size_.row_tokens == 1 ? size_.rows : 0,
                  size_.row_tokens},
        .state = {integers(), integers(), upload(pages), size_.rows, size_.row_pages()},
        .rows = upload(rows),
        .fed_tokens = integers(),
        .binding_count = integers(),
        .tokens = integers(),
        .positions = integers(),
        .token_slots = integers(),
        .row_lengths = integers(),
    };
    angles_ = noise(DType::kF32, size_.tokens(), kRotary);
    step_ops_->begin(batch_);
    rotary_->run(batch_, angles_);
  }

  // Returns what it chose.
  Tensor time_indexer() {
    const int tokens = size_.tokens();
    IndexerArguments arguments{
        .batch = batch_,
        .angles = angles_,
        .keys = noise(DType::kF32, tokens, kHead),
        .weights = noise(DType::kF32, tokens, kIndexHeads),
        .queries = noise(DType::kBF16, tokens, kIndexHeads * kHead),
        .selection = Tensor::dense(allocate<int32_t>(int64_t{tokens} * size_.top), DType::kI32,
                                   tokens, size_.top)};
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
    const double seconds = replay_seconds(*backend_, all_rounds) / (kRounds * kLayers);
    std::printf(
        "%3d heads, %3d x %5d after %6d, top %4d, %s  %-12s %9.1f us %5.0f GB/s %4.0f TFLOP/s\n",
        size_.heads, size_.rows, size_.row_tokens, size_.cached, size_.top,
        size_.fp8 != 0 ? " fp8" : "bf16", name, 1e6 * seconds, 1e-9 * bytes / seconds,
        1e-12 * flops / seconds);
  }

  static constexpr int kRounds = 3;

  Workload size_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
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
  std::vector<int> numbers;
  for (char* end = nullptr; end == nullptr || *end == ','; text = end + 1) {
    numbers.push_back(static_cast<int>(std::strtol(text, &end, 10)));
  }
  if (numbers.size() != 6 || std::ranges::min(numbers) < 0 ||
      std::min({numbers[0], numbers[1], numbers[2]}) == 0) {
    throw StartupError("expected HEADS,ROWS,TOKENS,CACHED,TOP,FP8, with the first three positive");
  }
  return {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]};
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
