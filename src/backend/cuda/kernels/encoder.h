// The kernels of encoders. ops/encoder.h describes what each computes. Widths are multiples of 8.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/encoder.h"

namespace sapwood::cuda {

inline constexpr int kMaxSegmentHeadSize = 128;

// encoder_rows.cu
void layer_normalize(const Queue& queue, const LayerNormArguments& arguments);
void apply_nonlinearity(const Queue& queue, const NonlinearityArguments& arguments);
void add_table_rows(const Queue& queue, const TableArguments& arguments);
void pool_segments(const Queue& queue, const PoolingArguments& arguments);
void rotate_heads(const Queue& queue, const EncoderSpec& spec, Tensor angles, Tensor qkv);

// segment_attention.cu. Queries and keys have been rotated.
void attend_segments(const Queue& queue, const EncoderSpec& spec,
                     const SegmentAttentionArguments& arguments);

// segment_attention_hopper.cu. The same, in another order of sums.
bool hopper_segments_win(const Queue& queue, const EncoderSpec& spec,
                         const SegmentAttentionArguments& arguments);
void attend_segments_hopper(const Queue& queue, const EncoderSpec& spec,
                            const SegmentAttentionArguments& arguments);

}  // namespace sapwood::cuda
