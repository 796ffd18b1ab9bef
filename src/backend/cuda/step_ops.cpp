// Binds the ops that open and close a step to their kernels.
#include "backend/cuda/context.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/step.h"

namespace sapwood::cuda {
namespace {

class DeviceStepOps : public StepOps {
 public:
  DeviceStepOps(Context& context, const StepOpsSpec& spec)
      : context_(context),
        draws_(context.device.allocate_zeroed(spec.max_logit_rows * sizeof(DrawState))) {}

  std::string kernels() const override { return "histogram threshold, Gumbel draw"; }

  void begin(const Batch& batch) const override {
    context_.planned_prefixes.reset();
    begin_step(context_.queue(), batch, split_tokens(batch.shape, context_.options.max_rows),
               context_.decode_parts.data<DecodePart>());
  }

  void resume(const Batch& batch) const override {
    context_.planned_prefixes.reset();
    resume_step(context_.queue(), batch, split_tokens(batch.shape, context_.options.max_rows),
                context_.decode_parts.data<DecodePart>());
  }

  void gather(Tensor input, const int32_t* indices, Tensor output) const override {
    cuda::gather(context_.queue(), input, indices, output);
  }

  void soft_cap(Tensor logits, float cap) const override {
    cuda::soft_cap(context_.queue(), logits, cap);
  }

  void adjust(const Batch& batch, const Adjustments& adjustments, Tensor logits,
              Tensor adjusted) const override {
    cuda::adjust(context_.queue(), batch, adjustments, logits, adjusted);
  }

  void sample(const Batch& batch, Tensor logits, TokenId* tokens) const override {
    cuda::sample(context_.queue(), batch, logits, reinterpret_cast<DrawState*>(draws_.get()),
                 tokens);
  }

  void score(Tensor logits, const TokenId* targets, int top_count,
             Candidate* scores) const override {
    cuda::score(context_.queue(), logits, targets, top_count, scores);
  }

  void score_watched(Tensor logits, const Candidate* scores, int top_count, const TokenId* watched,
                     int width, float* logprobs) const override {
    cuda::score_watched(context_.queue(), logits, scores, top_count, watched, width, logprobs);
  }

 private:
  Context& context_;
  Buffer draws_;
};

}  // namespace

std::unique_ptr<StepOps> bind_step_ops(Context& context, const StepOpsSpec& spec) {
  return std::make_unique<DeviceStepOps>(context, spec);
}

}  // namespace sapwood::cuda
