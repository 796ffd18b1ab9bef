#include "backend/cuda/recurrence.h"

#include <bit>

#include "backend/cuda/kernels/recurrence.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

class Recurrence : public RecurrenceOp {
 public:
  Recurrence(Context& context, const RecurrenceSpec& spec) : context_(context), spec_(spec) {
    const int64_t tokens = context.options.max_tokens;
    const int64_t chunks =
        chunk_count({.rows = context.options.max_rows, .tokens = context.options.max_tokens});
    convolved_.require(2 * tokens * spec.channels());
    own_overlaps_.require(tokens * spec.key_heads * sizeof(float));
    summaries_.require(chunks * spec.value_heads * sizeof(ChunkSummary));
    if (spec.is_channelwise()) {
      lasting_keys_.require(2 * tokens * spec.key_width());
      chunk_decays_.require(chunks * spec.step_width() * sizeof(float));
    }
  }

  std::string kernels() const override {
    return "convolution, one-pass decode, walk of drafts, mma chunked scan";
  }

  std::vector<Plane> planes() const override {
    const int64_t tail_bytes = int64_t{2} * (RecurrenceSpec::kTaps - 1) * spec_.channels();
    const int64_t state_bytes = int64_t{4} * spec_.value_width() * spec_.key_size;
    return {{"tails", "bfloat16 [token, channel]", tail_bytes, 1},
            {"states", "float32 [head, value, key]", state_bytes, 1}};
  }

  void run(const RecurrenceArguments& arguments) const override {
    const BatchShape& shape = arguments.batch.shape;
    const auto rows_in = [&](const Scratch& scratch, int columns) {
      return Tensor::dense(scratch.data(), DType::kBF16, shape.tokens, columns);
    };
    const RecurrenceProblem problem{
        .spec = spec_,
        .batch = arguments.batch,
        .group = arguments.group,
        .tails = arguments.tails,
        .states = arguments.states,
        .qkv = arguments.qkv,
        .steps = arguments.steps,
        .strengths = arguments.strengths,
        .output = arguments.output,
        .convolved = rows_in(convolved_, spec_.channels()),
        .own_overlaps = own_overlaps_.data<float>(),
        .summaries = summaries_.data<ChunkSummary>(),
        .lasting_keys = rows_in(lasting_keys_, spec_.key_width()),
        .chunk_decays = chunk_decays_.data<float>(),
    };
    const Queue& queue = context_.queue();
    if (arguments.batch.skipped != nullptr) {
      convolve_drafts(queue, problem);
      walk_drafts(queue, problem);
      return;
    }
    convolve(queue, problem);
    if (shape.single_rows > 0) {
      scan_single_rows(queue, problem);
    }
    if (shape.rows > shape.single_rows) {
      summarize_chunks(queue, problem);
      scan_long_rows(queue, problem);
    }
  }

 private:
  Context& context_;
  RecurrenceSpec spec_;
  Scratch& convolved_ = context_.scratch["convolved rows"];
  Scratch& own_overlaps_ = context_.scratch["own overlaps"];
  Scratch& summaries_ = context_.scratch["chunk summaries"];
  Scratch& lasting_keys_ = context_.scratch["lasting keys"];
  Scratch& chunk_decays_ = context_.scratch["chunk decays"];
};

}  // namespace

std::unique_ptr<RecurrenceOp> bind_recurrence(Context& context, const RecurrenceSpec& spec) {
  const auto key_size = static_cast<unsigned>(spec.key_size);
  if (!std::has_single_bit(key_size) || key_size < 32 || key_size > 256 ||
      spec.value_size % 16 != 0) {
    throw StartupError(
        "the CUDA back end needs recurrent keys of 32, 64, 128 or 256 and values of a multiple of "
        "16, not {} and {}; try --device cpu",
        spec.key_size, spec.value_size);
  }
  if (context.options.deterministic) {
    throw StartupError(
        "--enable-deterministic-inference cannot go with recurrent layers on a GPU, whose prefill "
        "and decoding round differently; try --device cpu");
  }
  return std::make_unique<Recurrence>(context, spec);
}

}  // namespace sapwood::cuda
