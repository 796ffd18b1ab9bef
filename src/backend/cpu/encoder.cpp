// Attention is the decoders' flash kernel without its causal mask. Its keys and values pass through
// scratch memory that looks like a cache with a page for each token.
#include "backend/cpu/encoder.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backend/ref/encoder.h"
#include "base/error.h"

namespace sapwood::cpu {
namespace {

constexpr int kPieceTokens = AttentionTask::kMaxQueries;

// Some of a segment's queries. It is one task for every head.
struct Piece {
  int segment = 0;
  int first_token = 0;
};

class CpuEncoderOps final : public EncoderOps {
 public:
  CpuEncoderOps(Workers& workers, const EncoderSpec& spec, DType dtype)
      : workers_(workers),
        spec_{.query_heads = spec.heads,
              .kv_heads = spec.heads,
              .head_size = spec.head_size,
              .scale = spec.scale},
        head_bytes_(round_up(spec.head_size, kBlock) * int64_t{element_bytes(dtype)}),
        plane_bytes_(head_bytes_ * spec.heads * spec.max_tokens),
        pages_(spec.max_tokens) {
    if (spec.head_size > AttentionTask::kMaxHeadSize) {
      throw StartupError("the CPU runs heads of up to {} values, not {}",
                         AttentionTask::kMaxHeadSize, spec.head_size);
    }
    std::iota(pages_.begin(), pages_.end(), 0);
    workers.shared.reserve(2 * plane_bytes_ + std::ssize(pages_) * sizeof(Piece));
    workers.own.reserve(AttentionTask::kScratchBytes);
  }

  std::string kernels() const override {
    return sapwood::format("{}, flash attention", workers_.kernels.name);
  }

  void run(const LayerNormArguments& arguments) const override {
    const int width = arguments.input.columns;
    workers_.for_each_row(arguments.input.rows, width, [&](int row) {
      auto* output = arguments.output.row<float>(row);
      workers_.kernels.encoder.layer_normalize(arguments.norm, arguments.input.row<float>(row),
                                               width, output);
      if (arguments.copy.rows > 0) {
        std::copy_n(output, width, arguments.copy.row<float>(row));
      }
    });
  }

  void run(const NonlinearityArguments& arguments) const override {
    const Tensor& rows = arguments.rows;
    workers_.for_each_row(rows.rows, rows.columns, [&](int row) {
      workers_.kernels.encoder.apply(arguments.kind, rows.row<float>(row), rows.columns);
    });
  }

  void run(const TableArguments& arguments) const override {
    workers_.for_each_row(arguments.sum.rows, arguments.sum.columns,
                          [&](int row) { ref::add_table_row(arguments, row); });
  }

  void run(const SegmentAttentionArguments& arguments) const override {
    SAPWOOD_CHECK(arguments.qkv.rows <= std::ssize(pages_));
    const bool rotates = arguments.angles.rows > 0;
    AttentionSpec rotating = spec_;
    rotating.rotary_size = rotates ? arguments.angles.columns : 0;
    workers_.for_each_row(arguments.qkv.rows, spec_.qkv_size(), [&](int token) {
      const float* angles = rotates ? arguments.angles.row<float>(token) : nullptr;
      workers_.kernels.cache_token(rotating, arguments.qkv.row<float>(token), angles,
                                   staged_head(0, 0), token);
    });

    const std::span<const Piece> pieces = cut(arguments.segments);
    const int heads = spec_.kv_heads;
    workers_.pool.run(static_cast<int>(pieces.size()) * heads, [&](int task, int thread) {
      attend(arguments, pieces[task / heads], task % heads, workers_.scratch_of(thread));
    });
  }

  void run(const PoolingArguments& arguments) const override {
    workers_.pool.run(arguments.segments.count,
                      [&](int segment, int /*thread*/) { ref::pool_segment(arguments, segment); });
  }

 private:
  // Its position 0 is `first_token`.
  CachedHead staged_head(int first_token, int head) const {
    std::byte* memory = workers_.shared.memory.get();
    const int64_t token_bytes = head_bytes_ * spec_.kv_heads;
    return {.keys = {memory, token_bytes},
            .values = {memory + plane_bytes_, token_bytes},
            .pages = &pages_[first_token],
            .head_bytes = head_bytes_,
            .head = head};
  }

  std::span<const Piece> cut(const Segments& segments) const {
    auto* pieces = reinterpret_cast<Piece*>(workers_.shared.memory.get() + 2 * plane_bytes_);
    size_t count = 0;
    for (int segment = 0; segment < segments.count; ++segment) {
      const int end = segments.starts[segment + 1];
      for (int token = segments.starts[segment]; token < end; token += kPieceTokens) {
        pieces[count++] = {segment, token};
      }
    }
    return {pieces, count};
  }

  void attend(const SegmentAttentionArguments& arguments, Piece piece, int head,
              std::byte* scratch) const {
    const int begin = arguments.segments.starts[piece.segment];
    const int end = arguments.segments.starts[piece.segment + 1];
    const auto share_of = [&](Tensor tensor) {
      return tensor.row_range(piece.first_token, std::min(kPieceTokens, end - piece.first_token))
          .column_range(head * spec_.head_size, spec_.head_size);
    };
    workers_.kernels.prefill({.spec = spec_,
                              .cache = staged_head(begin, head),
                              .queries = share_of(arguments.qkv),
                              .end = end - begin,
                              .output = share_of(arguments.output),
                              .is_causal = false},
                             scratch);
  }

  Workers& workers_;
  AttentionSpec spec_;
  int64_t head_bytes_;
  int64_t plane_bytes_;
  std::vector<int32_t> pages_;  // 0, 1, 2 and so on
};

}  // namespace

std::unique_ptr<EncoderOps> make_encoder_ops(Workers& workers, const EncoderSpec& spec,
                                             DType dtype) {
  return std::make_unique<CpuEncoderOps>(workers, spec, dtype);
}

}  // namespace sapwood::cpu
