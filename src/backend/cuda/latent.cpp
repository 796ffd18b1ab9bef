#include "backend/cuda/latent.h"

#include <bit>

#include "backend/cuda/kernels/latent.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

// The indexer scores as many tokens at a time as fit in this, at the longest context.
constexpr int64_t kScoreBytes = 256 << 20;

PagedBatch paged(const Batch& batch, int group, int page_rows, bool packed) {
  return {batch, group, std::countr_zero<unsigned>(page_rows), packed};
}

Plane plane_of(const char* name, int page_rows, int row_size) {
  return {name, "bfloat16 rows", int64_t{2} * page_rows * row_size, 1};
}

class HeadProduct : public HeadProductOp {
 public:
  HeadProduct(Context& context, const MatrixSpec& spec)
      : context_(context),
        matrix_(std::static_pointer_cast<const DeviceMatrix>(load_matrix(context, spec))),
        heads_(static_cast<int>(spec.parts.size())) {}

  std::string kernels() const override { return "mma with weights in registers"; }

  void run(Tensor input, Tensor output) const override {
    head_product(context_.queue(), matrix_->weights, heads_, input, output);
  }

 private:
  Context& context_;
  std::shared_ptr<const DeviceMatrix> matrix_;
  int heads_;
};

class LatentAttention : public LatentAttentionOp {
 public:
  LatentAttention(Context& context, const LatentAttentionSpec& spec)
      : context_(context), spec_(spec) {
    const int rows = context.options.max_rows;
    const int64_t place_heads =
        int64_t{latent_workspace_places(context.queue(), spec.heads, rows)} * spec.heads;
    pieces_.require(rows * sizeof(LatentPieces));
    outputs_.require(place_heads * kLatentSize * sizeof(float));
    log_masses_.require(place_heads * sizeof(float));
    if (spec.stripe && spec.sparsity) {
      const int64_t token_bytes = context.options.max_tokens * sizeof(int32_t);
      held_rows_.require(token_bytes * spec.sparsity.most_attended());
      held_counts_.require(token_bytes);
    }
  }

  std::string kernels() const override {
    return context_.queue().generation == 9 ? "mma up to 16 queries, then wgmma" : "mma";
  }

  Plane plane() const override {
    const PackedLatentRow row{spec_.latent_size, spec_.rotary_size};
    return packed_ ? Plane{"latents", "packed e4m3 rows", int64_t{page_rows_} * row.bytes(), 1}
                   : plane_of("latents", page_rows_, spec_.row_size());
  }

  void run(const LatentCacheArguments& arguments) const override {
    cache_latents(context_.queue(), problem_of(arguments), arguments.rows, arguments.angles);
  }

  void run(const LatentAttentionArguments& arguments) const override {
    LatentProblem problem = problem_of(arguments);
    BatchShape& shape = problem.batch.shape;
    shape.single_rows = split_tokens(shape, context_.options.max_rows);
    problem.selection = arguments.selection;
    problem.latents = arguments.latents;
    problem.log_totals = spec_.stripe ? arguments.log_totals : Tensor{};
    if (spec_.stripe && spec_.sparsity) {
      keep_held_rows(problem);
    }
    const auto attend = context_.options.deterministic ? attend_latents_in_order : attend_latents;
    attend(context_.queue(), problem,
           {context_.decode_parts.data<DecodePart>(), pieces_.data<LatentPieces>(),
            outputs_.data<float>(), log_masses_.data<float>()});
  }

 private:
  LatentProblem problem_of(const auto& arguments) const {
    return {paged(arguments.batch, arguments.group, page_rows_, packed_), spec_,
            Places(spec_.stripe), arguments.plane.data, arguments.rotary_queries};
  }

  void keep_held_rows(LatentProblem& problem) const {
    const Tensor held = Tensor::dense(held_rows_.data(), DType::kI32, problem.batch.shape.tokens,
                                      spec_.sparsity.most_attended());
    select_held_rows(context_.queue(), problem, held, held_counts_.data<int32_t>());
    problem.selection = held;
    problem.selected_counts = held_counts_.data<int32_t>();
  }

  Context& context_;
  LatentAttentionSpec spec_;
  int page_rows_ = context_.options.page_tokens / spec_.stripe.ranks;
  bool packed_ = context_.options.fp8_cache();
  Scratch& pieces_ = context_.scratch["latent pieces"];
  Scratch& outputs_ = context_.scratch["decode outputs"];
  Scratch& log_masses_ = context_.scratch["decode log masses"];
  Scratch& held_rows_ = context_.scratch["selected rows of a stripe"];
  Scratch& held_counts_ = context_.scratch["selected counts of a stripe"];
};

class Indexer : public IndexerOp {
 public:
  Indexer(Context& context, const IndexerSpec& spec)
      : context_(context),
        spec_(spec),
        pools_(round_up(ceil_div(context.options.context_tokens, spec.sparsity.pool_tokens), 16)),
        pass_tokens_(static_cast<int>(std::clamp<int64_t>(kScoreBytes / sizeof(float) / pools_, 1,
                                                          context.options.max_tokens))) {
    scores_.require(int64_t{pass_tokens_} * pools_ * sizeof(float));
  }

  std::string kernels() const override { return "mma scores, radix selection"; }

  std::vector<Plane> planes() const override {
    const int page_tokens = context_.options.page_tokens;
    const PackedKeyPage page{ceil_div(page_tokens, spec_.sparsity.pool_tokens), kIndexHeadSize};
    std::vector<Plane> planes = {packed_ ? Plane{"index keys",
                                                 "e4m3 rows, then scales",
                                                 page.bytes(),
                                                 1,
                                                 {page.code_bytes(), page.scale_bytes()}}
                                         : plane_of("index keys", page.keys, kIndexHeadSize)};
    if (spec_.pools()) {
      planes.push_back(plane_of("index pool members", page_tokens, 2 * kIndexHeadSize));
    }
    return planes;
  }

  void run(const IndexerArguments& arguments) const override {
    IndexProblem problem = problem_of(arguments);
    problem.angles = arguments.angles;
    problem.keys = arguments.keys;
    problem.gates = arguments.gates;
    problem.weights = arguments.weights;
    problem.queries = arguments.queries;
    problem.selection = arguments.selection;
    cache_index_keys(context_.queue(), problem);
    if (spec_.pools()) {
      pool_index_keys(context_.queue(), problem);
    }
    const int tokens = arguments.batch.shape.tokens;
    for (int first = 0; first < tokens; first += pass_tokens_) {
      select_positions(context_.queue(), problem, first,
                       Tensor::dense(scores_.data(), DType::kF32,
                                     std::min(pass_tokens_, tokens - first), pools_));
    }
  }

  void run(const IndexPoolArguments& arguments) const override {
    pool_index_keys(context_.queue(), problem_of(arguments));
  }

 private:
  IndexProblem problem_of(const auto& arguments) const {
    return {paged(arguments.batch, arguments.group, context_.options.page_tokens, packed_), spec_,
            std::countr_zero<unsigned>(spec_.sparsity.pool_tokens), arguments.key_plane.data,
            arguments.member_plane.data};
  }

  Context& context_;
  IndexerSpec spec_;
  bool packed_ = context_.options.fp8_cache();
  int pools_;
  int pass_tokens_;
  Scratch& scores_ = context_.scratch["index scores"];
};

}  // namespace

std::unique_ptr<HeadProductOp> bind_head_product(Context& context, const MatrixSpec& spec) {
  const WeightSource& head = spec.parts.front();
  if (head.columns() > kMaxHeadProductInputs || head.rows() % 16 != 0) {
    throw StartupError(
        "the CUDA back end needs up to {} inputs and a multiple of 16 outputs for a head of {}, "
        "not {} and {}; try --device cpu",
        kMaxHeadProductInputs, head.name, head.columns(), head.rows());
  }
  return std::make_unique<HeadProduct>(context, spec);
}

std::unique_ptr<LatentAttentionOp> bind_latent_attention(Context& context,
                                                         const LatentAttentionSpec& spec) {
  if (spec.latent_size != kLatentSize ||
      (spec.rotary_size != kLatentRotarySize && spec.rotary_size != 0)) {
    throw StartupError(
        "the CUDA back end needs a kv_lora_rank of {} and a qk_rope_head_dim of {} or 0, not {} "
        "and {}; try --device cpu",
        kLatentSize, kLatentRotarySize, spec.latent_size, spec.rotary_size);
  }
  if (context.options.cache_code == CacheCode::kE5M2) {
    throw StartupError("latent attention has no --kv-cache-dtype fp8_e5m2; use fp8_e4m3");
  }
  return std::make_unique<LatentAttention>(context, spec);
}

std::unique_ptr<IndexerOp> bind_indexer(Context& context, const IndexerSpec& spec) {
  if (spec.head_size != kIndexHeadSize || spec.heads > kMaxIndexHeads) {
    throw StartupError(
        "the CUDA back end needs an index_head_dim of {} and up to {} index_n_heads, not {} and "
        "{}; try --device cpu",
        kIndexHeadSize, kMaxIndexHeads, spec.head_size, spec.heads);
  }
  if (context.options.deterministic) {
    throw StartupError(
        "--enable-deterministic-inference cannot go with sparse attention on a GPU; try --device "
        "cpu");
  }
  SAPWOOD_CHECK(spec.rotary_size == kLatentRotarySize || spec.rotary_size == 0);
  return std::make_unique<Indexer>(context, spec);
}

}  // namespace sapwood::cuda
