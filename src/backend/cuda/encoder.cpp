#include "backend/cuda/encoder.h"

#include "backend/cuda/kernels/encoder.h"
#include "base/error.h"

namespace sapwood::cuda {
namespace {

class CudaEncoderOps final : public EncoderOps {
 public:
  CudaEncoderOps(Context& context, const EncoderSpec& spec) : context_(context), spec_(spec) {}

  std::string kernels() const override {
    const bool hopper = context_.queue().generation == 9 && !context_.options.deterministic;
    return hopper ? "segment attention with mma or wgmma" : "segment attention with mma";
  }

  void run(const LayerNormArguments& arguments) const override {
    layer_normalize(context_.queue(), arguments);
  }
  void run(const NonlinearityArguments& arguments) const override {
    apply_nonlinearity(context_.queue(), arguments);
  }
  void run(const TableArguments& arguments) const override {
    add_table_rows(context_.queue(), arguments);
  }
  void run(const SegmentAttentionArguments& arguments) const override {
    const Queue& queue = context_.queue();
    if (arguments.angles.rows > 0) {
      rotate_heads(queue, spec_, arguments.angles, arguments.qkv);
    }
    if (!context_.options.deterministic && hopper_segments_win(queue, spec_, arguments)) {
      attend_segments_hopper(queue, spec_, arguments);
    } else {
      attend_segments(queue, spec_, arguments);
    }
  }
  void run(const PoolingArguments& arguments) const override {
    pool_segments(context_.queue(), arguments);
  }

 private:
  Context& context_;
  EncoderSpec spec_;
};

}  // namespace

std::unique_ptr<EncoderOps> bind_encoder_ops(Context& context, const EncoderSpec& spec) {
  if (spec.head_size % 8 != 0 || spec.head_size > kMaxSegmentHeadSize) {
    throw StartupError(
        "the CUDA back end runs an encoder's heads in multiples of 8 up to {}, not of {}; try "
        "--device cpu",
        kMaxSegmentHeadSize, spec.head_size);
  }
  return std::make_unique<CudaEncoderOps>(context, spec);
}

}  // namespace sapwood::cuda
