// Times what 8 adapters of rank 16 add to the products of a layer of Llama-3.1-8B on the GPU.
#include <array>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cuda/backend.h"
#include "ops/low_rank.h"
#include "ops/workbench.h"

namespace sapwood {
namespace {

constexpr int kLayers = 4;  // so that neither weights nor adapters stay in L2
constexpr int kAdapters = 8;
constexpr int kRank = 16;
constexpr int kWidth = 4096;
constexpr int kInner = 14336;
constexpr int kMaxTokens = 8192;

struct Product {
  LowRankSite site;
  std::unique_ptr<LinearOp> plain;
  std::unique_ptr<LinearOp> ungated;
};

class Layers {
 public:
  Layers() {
    LowRankSpec spec{.max_rank = kRank, .adapters = kAdapters};
    for (int layer = 0; layer < kLayers; ++layer) {
      add(kWidth, {kWidth, 1024, 1024}, Gate::kNone, spec);
      add(kWidth, {kWidth}, Gate::kNone, spec);
      add(kWidth, {kInner, kInner}, Gate::kSilu, spec);
      add(kInner, {kWidth}, Gate::kNone, spec);
    }
    low_rank_ = backend_->bind_low_rank(spec);
    backend_->finish_loading();
    put_bank();
  }

  double layer_microseconds(int tokens, bool has_adapters) {
    std::vector<int32_t> slots(tokens);
    for (int token = 0; token < tokens; ++token) {
      slots[token] = token * 64 / tokens % kAdapters;
    }
    const Batch batch{.shape = {.tokens = tokens}, .token_slots = backend_.upload(slots)};
    return 1e6 / kLayers * replay_seconds(*backend_, [&] {
             embedding_->run(reinterpret_cast<const TokenId*>(batch.token_slots),
                             Tensor::dense(stream_.get(), DType::kF32, tokens, kWidth));
             if (has_adapters) {
               low_rank_->begin(batch, bank_);
             }
             for (const Product& product : products_) {
               run(batch, product, has_adapters);
             }
           });
  }

 private:
  void add(int inputs, const std::vector<int>& outputs, Gate gate, LowRankSpec& spec) {
    LowRankSite site{.gate = gate,
                     .first_term = static_cast<int>(terms_.size()),
                     .inputs = inputs,
                     .parts = static_cast<int>(outputs.size())};
    std::partial_sum(outputs.begin(), outputs.end(), site.starts + 1);
    MatrixSpec matrix;
    for (const int rows : outputs) {
      matrix.parts.push_back(
          WeightSource::from_noise("", {rows, inputs}, {terms_.size(), 0, 0.02F}));
      terms_.push_back({image_bytes_, image_bytes_ + 2 * kRank * inputs, kRank, 1});
      image_bytes_ += 2 * kRank * (inputs + rows);
    }
    const auto bind = [&](Gate own) {
      return backend_->bind_linear(
          {backend_->load_matrix({matrix.parts, own}), nullptr, kMaxTokens});
    };
    products_.push_back({site, bind(gate), bind(Gate::kNone)});
    spec.sites.push_back(site);
  }

  void put_bank() {
    std::vector<uint16_t> image(image_bytes_ / 2);
    WeightSource::from_noise("", {std::ssize(image)}, {1, 0, 0.01F})
        .read_as(DType::kBF16, 0, std::ssize(image), image.data());
    std::memcpy(image.data(), terms_.data(), terms_.size() * sizeof(LowRankTerm));
    const uint16_t* first = backend_.upload(image);
    std::byte* images = backend_.allocate<std::byte>(kAdapters * image_bytes_);
    std::vector<int32_t> adapters(kAdapters);
    for (int adapter = 0; adapter < kAdapters; ++adapter) {
      backend_->copy(first, images + adapter * image_bytes_, image_bytes_);
      adapters[adapter] = adapter;
    }
    bank_ = {images, image_bytes_, backend_.upload(adapters)};
  }

  // A product with several parts opens a sublayer, and the others close one.
  void run(const Batch& batch, const Product& product, bool has_adapters) {
    const LowRankSite& site = product.site;
    const int tokens = batch.shape.tokens;
    const auto rows = [&](int buffer, int columns) {
      return Tensor::dense(rows_[buffer].get(), DType::kBF16, tokens, columns);
    };
    const Tensor stream = Tensor::dense(stream_.get(), DType::kF32, tokens, kWidth);
    const bool opens = site.parts > 1;
    const bool is_gated = site.gate != Gate::kNone;
    const Tensor opened = rows(0, site.starts[is_gated ? 1 : site.parts]);
    LinearArguments arguments = opens ? LinearArguments{stream, norm_, opened}
                                      : LinearArguments{rows(0, site.inputs), {}, stream, true};
    if (!has_adapters) {
      product.plain->run(arguments);
      return;
    }
    if (opens) {
      arguments = {rows(1, kWidth), {}, is_gated ? rows(2, 2 * kInner) : opened};
      norm_op_->run(norm_, stream, arguments.input, /*accumulate=*/false);
    }
    product.ungated->run(arguments);
    low_rank_->run({{site, arguments.input, arguments.output, opened}, batch, bank_});
  }

  Buffer allocate_rows(int columns) {
    return backend_->allocate(int64_t{2} * kMaxTokens * columns);
  }

  Workbench backend_{
      cuda::make_backend({.max_rows = 64, .max_tokens = kMaxTokens, .context_tokens = 16})};
  Norm norm_{backend_->load_floats(std::vector<float>(kWidth, 1)), 1e-5F};
  std::unique_ptr<NormOp> norm_op_ = backend_->bind_norm(kWidth);
  std::unique_ptr<EmbeddingOp> embedding_ = backend_->bind_embedding(
      {backend_->load_matrix({{WeightSource::from_noise("", {kAdapters, kWidth}, {1, 0, 1})}})});
  Buffer stream_ = allocate_rows(2 * kWidth);
  std::array<Buffer, 3> rows_ = {allocate_rows(kInner), allocate_rows(kWidth),
                                 allocate_rows(2 * kInner)};
  std::vector<Product> products_;
  std::vector<LowRankTerm> terms_;
  int64_t image_bytes_ = 4096;  // the table of terms comes first
  std::unique_ptr<LowRankOp> low_rank_;
  AdapterBank bank_;
};

}  // namespace
}  // namespace sapwood

int main() {
  if (const sapwood::Status usable = sapwood::cuda::probe(0); !usable) {
    std::fprintf(stderr, "%s\n", usable.error().message.c_str());
    return 1;
  }
  sapwood::Layers layers;
  for (const int tokens : {64, sapwood::kMaxTokens}) {
    const double plain = layers.layer_microseconds(tokens, /*has_adapters=*/false);
    const double adapted = layers.layer_microseconds(tokens, /*has_adapters=*/true);
    std::printf("%4d tokens %8.1f us a layer, and %6.1f more with adapters\n", tokens, plain,
                adapted - plain);
  }
}
