// Latent attention as attention with one key-value head, whose keys are also its values. A sparse
// token's selection serves as its page table, for pages of one position.
//
// All heads read the same rows, so arithmetic bounds even decoding. A token is therefore divided
// among threads by head, which needs no merge and changes no result.
#include <algorithm>
#include <span>

#include "backend/cpu/latent.h"
#include "backend/cpu/striped_rows.h"
#include "backend/cpu/tree_rows.h"
#include "backend/ref/latent.h"
#include "base/strings.h"

namespace sapwood::cpu {
namespace {

constexpr int kMaxQueries = AttentionTask::kMaxQueries;
constexpr int kLeastTaskHeads = 4;

// Some heads of a run of tokens of one row; see SpacedRuns.
struct Piece {
  int first_token = 0;
  int tokens = 0;
  int first_head = 0;
  int heads = 0;
};

class LatentAttention final : public LatentAttentionOp {
 public:
  LatentAttention(Workers& workers, const LatentAttentionSpec& spec, const BackendOptions& options)
      : workers_(workers),
        spec_(spec),
        dtype_(options.dtype),
        code_(options.cache_code),
        page_tokens_(options.page_tokens / spec.stripe.ranks),
        deterministic_(options.deterministic) {
    workers.own.reserve(AttentionTask::kScratchBytes +
                        sizeof(float) * kMaxQueries * spec.row_size() +
                        sizeof(int32_t) * options.context_tokens);
  }

  std::string kernels() const override {
    return sapwood::format("{}, flash prefill and decode by head", workers_.kernels.name);
  }

  Plane plane() const override {
    return {"latents",
            is_packed() ? "packed e4m3 rows"
                        : sapwood::format("{} rows in blocks of 32", dtype_name(dtype_)),
            row_bytes() * page_tokens_, 1};
  }

  void run(const LatentCacheArguments& arguments) const override {
    const int rotary_size = spec_.rotary_size;
    const int query_size = spec_.heads * rotary_size;
    workers_.for_each_row(arguments.rows.rows, spec_.row_size() + query_size, [&](int token) {
      ref::rotate_heads(std::span(arguments.rotary_queries.row<float>(token), query_size),
                        rotary_size, rotary_size, arguments.angles, token);
      if (spec_.stripe.holds(arguments.batch.positions[token])) {
        cache(arguments, token);
      }
    });
  }

  void run(const LatentAttentionArguments& arguments) const override {
    const Batch& batch = arguments.batch;
    const int singles = batch.shape.single_rows;
    if (singles > 0) {
      const int wanted_parts = ceil_div(workers_.pool.size(), singles);
      const int heads =
          std::clamp(ceil_div(spec_.heads, wanted_parts), kLeastTaskHeads, kMaxQueries);
      attend_tokens(arguments, 0, singles, 1, heads);
    }
    const int heads = std::min(spec_.heads, kMaxQueries);
    for (const BatchRow& row : std::span(batch.rows, batch.shape.rows).subspan(singles)) {
      attend_tokens(arguments, row.first_token, row.token_count,
                    spec_.sparsity || batch.skipped != nullptr ? 1 : kMaxQueries / heads, heads);
    }
  }

 private:
  bool is_packed() const { return code_ != CacheCode::kNone; }
  PackedLatentRow packing() const { return {spec_.latent_size, spec_.rotary_size}; }
  int64_t row_bytes() const {
    return is_packed() ? packing().bytes()
                       : round_up(spec_.row_size(), kBlock) * element_bytes(dtype_);
  }

  AttentionSpec as_plain(int heads) const {
    return {
        .query_heads = heads, .kv_heads = 1, .head_size = spec_.row_size(), .scale = spec_.scale};
  }

  CachedHead all_positions(const Batch& batch, int group, PlaneView plane, int token) const {
    const CacheRows rows = ref::cache_rows(batch, group, token, page_tokens_);
    return {plane, plane, rows.pages, rows.page_shift, row_bytes(), 0, code_, packing()};
  }

  void cache(const LatentCacheArguments& arguments, int token) const {
    const int size = spec_.row_size();
    const auto* given = arguments.rows.row<float>(token);
    float key_and_value[2 * AttentionTask::kMaxHeadSize];
    float* rotary_key = key_and_value + spec_.latent_size;
    workers_.kernels.normalize(spec_.latent_norm, given, spec_.latent_size, key_and_value, false);
    std::copy_n(given + spec_.latent_size, spec_.rotary_size, rotary_key);
    ref::rotate_heads(std::span(rotary_key, spec_.rotary_size), spec_.rotary_size,
                      spec_.rotary_size, arguments.angles, token);
    const CachedHead rows = all_positions(arguments.batch, arguments.group, arguments.plane, token);
    const int place = spec_.stripe.before(arguments.batch.positions[token]);
    if (is_packed()) {
      auto* row = reinterpret_cast<std::byte*>(rows.key(place));
      ref::encode_scaled(std::span(key_and_value, spec_.latent_size), row,
                         row + packing().scales_offset());
      narrow(std::span(rotary_key, spec_.rotary_size), DType::kBF16,
             row + packing().rotary_offset());
      return;
    }
    std::copy_n(key_and_value, size, key_and_value + size);
    workers_.kernels.cache_token(as_plain(0), key_and_value, nullptr, rows, place);
  }

  void attend_tokens(const LatentAttentionArguments& arguments, int first_token, int tokens,
                     int piece_tokens, int piece_heads) const {
    const int head_parts = ceil_div(spec_.heads, piece_heads);
    const SpacedRuns runs{first_token, tokens, piece_tokens, spec_.stripe.ranks};
    workers_.pool.run(runs.count() * head_parts, [&](int task, int thread) {
      const Portion run = runs[task / head_parts];
      const int head = task % head_parts * piece_heads;
      attend(arguments, {run.first, run.count, head, std::min(piece_heads, spec_.heads - head)},
             workers_.scratch_of(thread));
    });
  }

  // Points the task at the rows that its first token sees, and the next ones. `table` has room for
  // a context.
  void choose_rows(const LatentAttentionArguments& arguments, int token, int32_t* table,
                   AttentionTask& task) const {
    const Stripe stripe = spec_.stripe;
    const TreeMask path = TreeMask::of(arguments.batch, token);
    int seen = stripe.before(path.position + 1);
    if (spec_.sparsity) {
      const std::span chosen(arguments.selection.row<int32_t>(token),
                             spec_.sparsity.attended(path.depth()));
      const std::span<const int32_t> own = stripe ? own_rows(chosen, stripe, table) : chosen;
      task.cache.keys = task.cache.values = {arguments.plane.data, row_bytes()};
      task.cache.pages = own.data();
      task.cache.page_shift = 0;
      seen = static_cast<int>(own.size());
    }
    task.query_position = seen - 1;
    task.end = seen - 1 + task.queries.rows;
    if (arguments.batch.skipped != nullptr && !spec_.sparsity) {
      mask_tree(path, /*window=*/0, stripe, table, task);
    }
  }

  void attend(const LatentAttentionArguments& arguments, const Piece& piece,
              std::byte* scratch) const {
    const Batch& batch = arguments.batch;
    const int size = spec_.row_size();
    const Tensor queries = Tensor::dense(scratch + AttentionTask::kScratchBytes, DType::kF32,
                                         piece.tokens, piece.heads * size);
    const auto for_each_query = [&](const auto& body) {
      for (int index = 0; index < piece.tokens * piece.heads; ++index) {
        const int token = piece.first_token + index / piece.heads * spec_.stripe.ranks;
        const int head = piece.first_head + index % piece.heads;
        body(queries.row<float>(0) + index * size,
             arguments.latents.row<float>(token) + head * spec_.latent_size,
             arguments.rotary_queries.row<float>(token) + head * spec_.rotary_size);
      }
    };
    for_each_query([&](float* query, const float* latent, const float* rotary) {
      std::copy_n(rotary, spec_.rotary_size, std::copy_n(latent, spec_.latent_size, query));
    });

    const AttentionSpec plain = as_plain(piece.heads);
    const bool decodes = piece.first_token < batch.shape.single_rows && !deterministic_;
    float log_totals[kMaxQueries];
    AttentionTask task{
        .spec = plain,
        .cache = all_positions(batch, arguments.group, arguments.plane, piece.first_token),
        .queries = queries,
        .output = queries,
        .log_totals = spec_.stripe ? log_totals : nullptr};
    choose_rows(arguments, piece.first_token,
                reinterpret_cast<int32_t*>(queries.row<float>(0) + kMaxQueries * size), task);
    (decodes ? workers_.kernels.decode : workers_.kernels.prefill)(task, scratch);
    for_each_query([&](const float* output, float* latent, const float* /*rotary*/) {
      std::copy_n(output, spec_.latent_size, latent);
    });
    if (spec_.stripe) {
      spread(log_totals, spaced_rows(arguments.log_totals, {piece.first_token, piece.tokens},
                                     spec_.stripe.ranks)
                             .column_range(piece.first_head, piece.heads));
    }
  }

  Workers& workers_;
  LatentAttentionSpec spec_;
  DType dtype_;
  CacheCode code_;
  int page_tokens_;     // of its stripe
  bool deterministic_;  // one kernel then takes all tokens
};

}  // namespace

std::unique_ptr<LatentAttentionOp> make_latent_attention(Workers& workers,
                                                         const LatentAttentionSpec& spec,
                                                         const BackendOptions& options) {
  const bool can_pack = options.cache_code == CacheCode::kE4M3 &&
                        spec.latent_size % kScaleGroup == 0 && spec.rotary_size % kBlock == 0;
  if (spec.row_size() > AttentionTask::kMaxHeadSize || (options.fp8_cache() && !can_pack)) {
    return ref::make_latent_attention(spec, options);
  }
  return std::make_unique<LatentAttention>(workers, spec, options);
}

}  // namespace sapwood::cpu
