// Binds rotation and attention to their kernels.
#include "backend/cuda/kernels/attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "backend/cuda/context.h"
#include "backend/cuda/rounding_product.h"
#include "base/error.h"
#include "ops/handover.h"

namespace sapwood::cuda {
namespace {

class Rotary : public RotaryOp {
 public:
  Rotary(Context& context, const RotarySpec& spec)
      : context_(context),
        frequencies_(context.load_floats(spec.frequencies)),
        magnitude_(spec.magnitude),
        chunks_(spec.chunks) {}

  std::string kernels() const override { return "rotary angles"; }

  void run(const Batch& batch, Tensor angles) const override {
    rotary_angles(context_.queue(), batch, frequencies_, magnitude_, chunks_, angles);
  }

 private:
  Context& context_;
  const float* frequencies_;
  float magnitude_;
  DualChunk chunks_;
};

class Attention : public AttentionOp, public Handover {
 public:
  Attention(Context& context, const AttentionSpec& spec)
      : context_(context),
        spec_(spec),
        code_(context.options.cache_code),
        page_tokens_(context.options.page_tokens / spec.stripe.ranks),
        uses_hopper_(hopper_attention_takes(context.queue(), spec, page_tokens_)),
        decoding_(choose_decoding()) {
    if (!is_coded()) {
      spec_.key_scale = spec_.value_scale = 1;
    }
    spec_.scale *= spec_.key_scale;
    const int64_t rows = context.options.max_rows;
    const int64_t draft_places = draft_workspace_places(context.queue());
    const int64_t part_heads = std::max(
        int64_t{decode_part_count(context.options.max_rows)} * spec.query_heads, draft_places);
    outputs_.require(part_heads * spec.head_size * sizeof(float));
    log_masses_.require(part_heads * sizeof(float));
    arrivals_.require(std::max(rows * spec.query_heads, draft_places) * sizeof(int32_t));
    if (shares_prefixes(rows)) {
      const int64_t partial_heads = int64_t{most_partials()} * spec.query_heads;
      prefix_plan_.require(sizeof(PrefixPlan));
      partials_.require(2 * partial_heads * spec.head_size);
      partial_totals_.require(partial_heads * sizeof(float));
    }
  }

  std::string kernels() const override {
    constexpr std::array kNames{"split", "ordered", "flash"};
    return sapwood::format("{} decode, {} flash prefill", kNames[static_cast<int>(decoding_)],
                           uses_hopper_ ? "wgmma" : "mma");
  }

  std::vector<Plane> planes() const override {
    const std::string codec =
        sapwood::format("{} rows", is_coded() ? cache_code_name(code_) : "bfloat16");
    return {{"keys", codec, page_bytes(), 1}, {"values", codec, page_bytes(), 1}};
  }

  // A block of any kernel must hold whole steps of the product's input.
  void hand_over_to(LinearOp& consumer) override {
    auto* product = dynamic_cast<RoundingProduct*>(&consumer);
    const int group_columns = spec_.query_heads / spec_.kv_heads * spec_.head_size;
    if (product != nullptr && !spec_.stripe && spec_.head_size >= 64 &&
        std::has_single_bit(static_cast<unsigned>(spec_.head_size)) &&
        group_columns % kStepColumns == 0) {
      product->leave_rounding();
      consumer_ = product;
    }
  }

  void run(const AttentionArguments& arguments) const override {
    SAPWOOD_CHECK(arguments.keys.page_bytes == page_bytes() &&
                  arguments.values.page_bytes == page_bytes());
    const Queue& queue = context_.queue();
    AttentionProblem problem{
        .spec = spec_,
        .batch = arguments.batch,
        .group = arguments.group,
        .page_shift = std::countr_zero(static_cast<unsigned>(page_tokens_)),
        .keys = arguments.keys.data,
        .values = arguments.values.data,
        .angles = arguments.angles,
        .qkv = arguments.qkv,
        .output = arguments.output,
        .codec = {code_, spec_},
        .rounded = consumer_ ? consumer_->handed_rows(arguments.output.rows) : RoundedRows{},
        .places = Places(spec_.stripe),
        .log_totals = spec_.stripe ? arguments.log_totals : Tensor{},
    };
    DecodeWorkspace workspace{context_.decode_parts.data<DecodePart>(), outputs_.data<float>(),
                              log_masses_.data<float>(), arrivals_.data<int32_t>()};
    if (draft_attention_takes(queue, problem)) {
      attend_drafts(queue, problem, workspace);
      return;
    }
    BatchShape& shape = problem.batch.shape;
    shape.single_rows = decoding_ == Decoding::kFlash ? 0 : shape.single_rows;
    if (shape.rows > shape.single_rows) {
      cache_long_rows(queue, problem);
      (uses_hopper_ ? attend_long_rows_hopper : attend_long_rows)(queue, problem);
    }
    if (shape.single_rows > 0 && decoding_ == Decoding::kOrdered) {
      attend_single_rows_in_order(queue, problem);
    } else if (shape.single_rows > 0) {
      if (shares_prefixes(shape.single_rows)) {
        workspace.prefixes = read_prefixes(problem);
      }
      attend_single_rows(queue, problem, workspace);
    }
  }

 private:
  // The kernel for rows that feed one token.
  enum class Decoding { kSplit, kOrdered, kFlash };

  Decoding choose_decoding() const {
    if (!context_.options.deterministic) {
      return spec_.chunks.period % kDecodeTileTokens == 0 ? Decoding::kSplit : Decoding::kFlash;
    }
    const bool is_plain = !is_coded() && !spec_.chunks && !spec_.stripe;
    return uses_hopper_ && is_plain ? Decoding::kOrdered : Decoding::kFlash;
  }

  bool shares_prefixes(int64_t rows) const {
    return decoding_ == Decoding::kSplit && rows >= kLeastSharingRows &&
           prefix_tile_rows(spec_) > 0;
  }

  int most_partials() const {
    return std::min(context_.options.max_rows, kMostSharingRows) + kSparePartials;
  }

  SharedPrefixes read_prefixes(const AttentionProblem& problem) const {
    auto* plan = prefix_plan_.data<PrefixPlan>();
    const PrefixLayout layout{problem.group, problem.page_shift, prefix_tile_rows(spec_)};
    if (std::exchange(context_.planned_prefixes, layout) != layout) {
      plan_prefixes(context_.queue(), problem.batch, layout, plan);
    }
    const SharedPrefixes prefixes{
        plan,
        Tensor::dense(partials_.data(), DType::kBF16, most_partials(),
                      spec_.query_heads * spec_.head_size),
        Tensor::dense(partial_totals_.data(), DType::kF32, most_partials(), spec_.query_heads)};
    attend_prefixes(context_.queue(), problem, prefixes);
    return prefixes;
  }

  bool is_coded() const { return code_ != CacheCode::kNone; }

  int64_t page_bytes() const {
    const int64_t value_bytes = is_coded() ? 1 : 2;
    return value_bytes * spec_.kv_heads * page_tokens_ * spec_.head_size;
  }

  Context& context_;
  AttentionSpec spec_;
  CacheCode code_;
  int page_tokens_;  // of its stripe
  bool uses_hopper_;
  Decoding decoding_;
  const RoundingProduct* consumer_ = nullptr;
  Scratch& outputs_ = context_.scratch["decode outputs"];
  Scratch& log_masses_ = context_.scratch["decode log masses"];
  Scratch& arrivals_ = context_.scratch["decode arrivals"];
  Scratch& prefix_plan_ = context_.scratch["prefix plan"];
  Scratch& partials_ = context_.scratch["prefix outputs"];
  Scratch& partial_totals_ = context_.scratch["prefix log totals"];
};

}  // namespace

std::unique_ptr<RotaryOp> bind_rotary(Context& context, const RotarySpec& spec) {
  return std::make_unique<Rotary>(context, spec);
}

std::unique_ptr<AttentionOp> bind_attention(Context& context, const AttentionSpec& spec) {
  if (spec.head_size % 8 != 0 || spec.head_size > kMaxHeadSize || spec.rotary_size % 16 != 0) {
    throw StartupError(
        "the CUDA back end needs a head size that is a multiple of 8 up to {}, and a multiple of "
        "16 rotated dimensions, not {} and {}; try --device cpu",
        kMaxHeadSize, spec.head_size, spec.rotary_size);
  }
  if (context.options.fp8_cache() && spec.head_size % 16 != 0) {
    throw StartupError("--kv-cache-dtype fp8_{} needs a head size that is a multiple of 16, not {}",
                       cache_code_name(context.options.cache_code), spec.head_size);
  }
  return std::make_unique<Attention>(context, spec);
}

}  // namespace sapwood::cuda
