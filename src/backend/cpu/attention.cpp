// Cuts a batch's attention into pieces, each of which is one task for every key-value head.
//
// A row of several tokens is cut by token. A row of one is cut by position if it is long, and the
// results are merged. Cuts depend on the row alone, so its result does not depend on the batch.
// It does depend on which of the two kernels takes a token, so a deterministic back end has only
// one.
//
// Kernels see a stripe as a whole cache. Tokens that lie `ranks` apart see one more of its
// positions each, as neighbours do in a whole cache, so a piece is made of those.
#include <bit>
#include <cmath>
#include <span>

#include "backend/cpu/ops.h"
#include "backend/cpu/striped_rows.h"
#include "backend/cpu/tree_rows.h"
#include "base/error.h"

namespace sapwood::cpu {
namespace {

constexpr int kMaxSplits = 8;
constexpr int kSplitTokens = 512;  // a span is split into parts of at most this, while it can be

struct Piece {
  int first_token = 0;
  int token_count = 0;
  int begin = 0;  // of the places in the stripe that it reads
  int end = 0;
  bool decodes = false;
  int split = 0;
  int splits = 1;  // of its row, which are consecutive pieces
};

class Attention final : public AttentionOp {
 public:
  Attention(Workers& workers, const AttentionSpec& spec, const BackendOptions& options)
      : workers_(workers),
        spec_(spec),
        dtype_(options.dtype),
        code_(options.cache_code),
        deterministic_(options.deterministic),
        page_tokens_(options.page_tokens / spec.stripe.ranks),
        group_size_(spec.query_heads / spec.kv_heads) {
    if (!is_coded()) {
      spec_.key_scale = spec_.value_scale = 1;
    }
    if (spec.head_size > AttentionTask::kMaxHeadSize || group_size_ > AttentionTask::kMaxQueries) {
      throw StartupError(
          "the CPU runs heads of up to {} values in groups of up to {}, not {} in {}",
          AttentionTask::kMaxHeadSize, AttentionTask::kMaxQueries, spec.head_size, group_size_);
    }
    const int64_t single_pieces = int64_t{options.max_rows} * splits_of(options.context_tokens);
    const int64_t max_pieces =
        single_pieces * spec.stripe.ranks + options.max_tokens / piece_tokens();
    pieces_bytes_ = round_up(max_pieces * sizeof(Piece), kLineBytes);
    workers.shared.reserve(pieces_bytes_ + single_pieces * partial_floats() * sizeof(float));
    workers.own.reserve(AttentionTask::kScratchBytes + sizeof(int32_t) * options.context_tokens);
  }

  std::string kernels() const override {
    return sapwood::format("{}, flash prefill and {} decode", workers_.kernels.name,
                           deterministic_ ? "flash" : "split");
  }

  std::vector<Plane> planes() const override {
    const std::string codec = sapwood::format(
        "{} rows in blocks of 32", is_coded() ? cache_code_name(code_) : dtype_name(dtype_));
    const int64_t page_bytes = head_bytes() * page_tokens_ * spec_.kv_heads;
    return {{"keys", codec, page_bytes, 1}, {"values", codec, page_bytes, 1}};
  }

  void run(const AttentionArguments& arguments) const override {
    const Batch& batch = arguments.batch;
    workers_.for_each_row(batch.shape.tokens, spec_.qkv_size(), [&](int token) {
      const float* angles = spec_.rotary_size > 0 ? arguments.angles.row<float>(token) : nullptr;
      const int position = batch.positions[token];
      AttentionSpec spec = spec_;
      spec.kv_heads = spec.stripe.holds(position) ? spec.kv_heads : 0;
      workers_.kernels.cache_token(spec, arguments.qkv.row<float>(token), angles,
                                   cached_head(arguments, token, 0), spec.stripe.before(position));
    });

    if (batch.skipped != nullptr) {
      workers_.pool.run(batch.shape.tokens * spec_.kv_heads, [&](int task, int thread) {
        const Piece piece{task % batch.shape.tokens, 1, 0, 0, /*decodes=*/true};
        attend(arguments, piece, 0, task / batch.shape.tokens, workers_.scratch_of(thread));
      });
      return;
    }

    const std::span<const Piece> pieces = cut(batch);
    const int count = static_cast<int>(pieces.size());
    workers_.pool.run(count * spec_.kv_heads, [&](int task, int thread) {
      const int index = task / spec_.kv_heads;
      attend(arguments, pieces[index], index, task % spec_.kv_heads, workers_.scratch_of(thread));
    });

    if (std::ranges::any_of(pieces, [](const Piece& piece) { return piece.splits > 1; })) {
      workers_.for_each_row(count * spec_.query_heads, spec_.head_size * kMaxSplits, [&](int task) {
        const int index = task / spec_.query_heads;
        if (const Piece& piece = pieces[index]; piece.splits > 1 && piece.split == 0) {
          merge(arguments, piece, index, task % spec_.query_heads);
        }
      });
    }
  }

 private:
  static int splits_of(int span) { return std::clamp(ceil_div(span, kSplitTokens), 1, kMaxSplits); }

  bool is_coded() const { return code_ != CacheCode::kNone; }
  int piece_tokens() const { return AttentionTask::kMaxQueries / group_size_; }
  int64_t head_bytes() const {
    return round_up(spec_.head_size, kBlock) * (is_coded() ? 1 : element_bytes(dtype_));
  }

  // A split's result: an output for each head, then the logarithm of each head's total weight.
  int64_t partial_floats() const { return int64_t{spec_.query_heads} * (spec_.head_size + 1); }
  float* partial_outputs(int piece) const {
    return reinterpret_cast<float*>(workers_.shared.memory.get() + pieces_bytes_) +
           piece * partial_floats();
  }
  float* partial_log_totals(int piece) const {
    return partial_outputs(piece) + spec_.query_heads * spec_.head_size;
  }

  CachedHead cached_head(const AttentionArguments& arguments, int token, int head) const {
    const Batch& batch = arguments.batch;
    return {arguments.keys,
            arguments.values,
            batch.state.page_table(arguments.group, batch.token_slots[token]),
            std::countr_zero<unsigned>(page_tokens_),
            head_bytes(),
            head,
            code_};
  }

  // How many of the stripe's positions a full window holds, if it ends at this one.
  int window_places(int position) const {
    const int start =
        position % spec_.stripe.ranks + spec_.stripe.ranks + 1 - spec_.window % spec_.stripe.ranks;
    return spec_.stripe.before(start + spec_.window) - spec_.stripe.before(start);
  }

  // By a piece whose first token is at `position`.
  Portion places_seen(int position, int tokens) const {
    const int own_end = spec_.stripe.before(position + 1);
    if (spec_.window == 0) {
      return {0, own_end + tokens - 1};
    }
    const int window = window_places(position);
    const int begin = std::max(own_end - window, 0);
    return {begin, window > 0 ? own_end + tokens - 1 - begin : 0};
  }

  std::span<const Piece> cut(const Batch& batch) const {
    const std::span room(reinterpret_cast<Piece*>(workers_.shared.memory.get()),
                         pieces_bytes_ / sizeof(Piece));
    size_t count = 0;
    for (int index = 0; index < batch.shape.rows; ++index) {
      const BatchRow& row = batch.rows[index];
      const bool decodes = index < batch.shape.single_rows && !deterministic_;
      const SpacedRuns runs{row.first_token, row.token_count, piece_tokens(), spec_.stripe.ranks};
      for (int run = 0; run < runs.count(); ++run) {
        const auto [token, tokens] = runs[run];
        const auto [begin, span] = places_seen(batch.positions[token], tokens);
        const int splits = decodes ? splits_of(span) : 1;
        SAPWOOD_CHECK(count + splits <= room.size());
        for (int split = 0; split < splits; ++split) {
          room[count++] = {token,
                           tokens,
                           begin + span * split / splits,
                           begin + span * (split + 1) / splits,
                           decodes,
                           split,
                           splits};
        }
      }
    }
    return room.first(count);
  }

  void attend(const AttentionArguments& arguments, const Piece& piece, int index, int kv_head,
              std::byte* scratch) const {
    const int first_head = kv_head * group_size_;
    const auto heads_of = [&](Tensor tensor, int size) {
      return spaced_rows(tensor, {piece.first_token, piece.token_count}, spec_.stripe.ranks)
          .column_range(first_head * size, group_size_ * size);
    };
    const int position = arguments.batch.positions[piece.first_token];
    AttentionSpec spec = spec_;
    spec.window = window_places(position);
    float log_totals[AttentionTask::kMaxQueries];
    AttentionTask task = {
        .spec = spec,
        .cache = cached_head(arguments, piece.first_token, kv_head),
        .queries = heads_of(arguments.qkv, spec_.head_size),
        .query_position = spec_.stripe.before(position + 1) - 1,
        .begin = piece.begin,
        .end = piece.end,
        .sinks = spec_.sinks != nullptr && piece.split == 0 ? spec_.sinks + first_head : nullptr,
        .output = heads_of(arguments.output, spec_.head_size),
        .log_totals = spec_.stripe ? log_totals : nullptr};
    if (spec_.chunks) {
      task.angles = arguments.angles.row_range(piece.first_token, piece.token_count);
    }
    if (arguments.batch.skipped != nullptr) {
      mask_tree(TreeMask::of(arguments.batch, piece.first_token), spec_.window, spec_.stripe,
                reinterpret_cast<int32_t*>(scratch + AttentionTask::kScratchBytes), task);
    }
    if (piece.splits > 1) {
      task.output.data = partial_outputs(index) + first_head * spec_.head_size;
      task.log_totals = partial_log_totals(index) + first_head;
    }
    (piece.decodes ? workers_.kernels.decode : workers_.kernels.prefill)(task, scratch);
    if (spec_.stripe && piece.splits == 1) {
      spread(log_totals, heads_of(arguments.log_totals, 1));
    }
  }

  void merge(const AttentionArguments& arguments, const Piece& piece, int first_piece,
             int head) const {
    const int splits = piece.splits;
    float top = -INFINITY;
    for (int split = 0; split < splits; ++split) {
      top = std::max(top, partial_log_totals(first_piece + split)[head]);
    }
    float weights[kMaxSplits];
    float total = 0;
    for (int split = 0; split < splits; ++split) {
      weights[split] = std::exp(partial_log_totals(first_piece + split)[head] - top);
      total += weights[split];
    }
    for (int column = head * spec_.head_size; column < (head + 1) * spec_.head_size; ++column) {
      float sum = 0;
      for (int split = 0; split < splits; ++split) {
        sum += weights[split] * partial_outputs(first_piece + split)[column];
      }
      arguments.output.row<float>(piece.first_token)[column] = sum / total;
    }
    if (spec_.stripe) {
      arguments.log_totals.row<float>(piece.first_token)[head] = top + std::log(total);
    }
  }

  Workers& workers_;
  AttentionSpec spec_;
  DType dtype_;
  CacheCode code_;
  bool deterministic_;
  int page_tokens_;  // of its stripe
  int group_size_;
  int64_t pieces_bytes_ = 0;  // at the start of the shared scratch; the splits' results follow
};

}  // namespace

std::unique_ptr<AttentionOp> make_attention(Workers& workers, const AttentionSpec& spec,
                                            const BackendOptions& options) {
  return std::make_unique<Attention>(workers, spec, options);
}

}  // namespace sapwood::cpu
