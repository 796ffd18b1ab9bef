// Kernels that make one pass over rows of activations. Widths are multiples of 8 unless noted.
#pragma once

#include "backend/cuda/kernels/queue.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace sapwood::cuda {

// Each is described by the op of the same name.
void embed(const Queue& queue, Tensor table, float scale, const TokenId* tokens, Tensor output);
void normalize(const Queue& queue, const Norm& norm, Tensor input, Tensor output, bool accumulate);
// As `normalize`, ahead of a product, which may start to fetch its weights meanwhile.
void normalize_input(const Queue& queue, const Norm& norm, Tensor input, Tensor output);
void gather(const Queue& queue, Tensor input, const int32_t* indices, Tensor output);  // any width
void soft_cap(const Queue& queue, Tensor logits, float cap);                           // any width

// `pairs` is bfloat16 [rows, 2 * outputs], gate and up alternating.
void gate_pairs(const Queue& queue, Gate gate, Tensor pairs, Tensor output);

// Sets every row of `output`, of any width, to `bias`, or adds `bias` to it.
void spread_bias(const Queue& queue, const float* bias, Tensor output, bool accumulate);

// Draws a bfloat16 matrix in place, with the values that the fill gives on the host.
void fill_noise(const Queue& queue, const RandomFill& fill, Tensor output);

// Copies 4-byte words, where either side may be pinned host memory.
void copy_words(const Queue& queue, const void* source, void* target, int count);

}  // namespace sapwood::cuda
