// What an encoder, of text or of images, needs besides products: it sees whole sequences at once,
// in both directions, and caches nothing.
#pragma once

#include <cstdint>

#include "format/tensor.h"
#include "ops/op.h"

namespace sapwood {

// Runs of consecutive rows that belong together: texts, images, or windows of an image.
struct Segments {
  const int32_t* starts = nullptr;  // [count + 1] in the back end's memory; rises strictly from 0
  int count = 0;
};

// y = (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias
struct LayerNorm {
  const float* scale = nullptr;  // [columns] in the back end's memory
  const float* bias = nullptr;   // [columns]
  float epsilon = 0;
};

// A norm after a sublayer feeds both the residual stream and the next product, so it can leave its
// result in two types at once.
struct LayerNormArguments {
  LayerNorm norm;
  Tensor input;   // float32
  Tensor output;  // float32 or of the activation type; may be `input`
  Tensor copy{};  // if it has rows, a second such output
};

//   kGelu       x * (1 + erf(x / sqrt(2))) / 2
//   kGeluTanh   x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
//   kQuickGelu  x * sigmoid(1.702 * x)
enum class Nonlinearity : uint8_t { kGelu, kGeluTanh, kQuickGelu, kSilu, kRelu };

struct NonlinearityArguments {
  Nonlinearity kind = Nonlinearity::kGelu;
  Tensor rows;  // of the activation type; changed in place
};

// Adds row `indices[i]` of a learned table to row i of `sum`. Both are float32.
struct TableArguments {
  Tensor table;
  const int32_t* indices = nullptr;
  Tensor sum;
};

// Each token attends to all tokens of its segment, and to no others.
struct SegmentAttentionArguments {
  Segments segments;
  Tensor qkv;     // [tokens, 3 * heads * head_size] queries, keys, values; may be overwritten
  Tensor output;  // [tokens, heads * head_size]; both are of the activation type
  // If it has rows: float32 [tokens, 2 * pairs], cosines and then sines. Dimension i < pairs of
  // each query and key then rotates with dimension i + pairs.
  Tensor angles{};
};

// kWeightedMean gives the i-th token the weight i, counting from 1. kRootMean divides the sum by
// the square root of the length.
enum class Pooling : uint8_t { kFirst, kLast, kMean, kWeightedMean, kRootMean, kMax };

struct PoolingArguments {
  Pooling kind = Pooling::kMean;
  Segments segments;
  Tensor input;   // float32 [tokens, width]
  Tensor output;  // float32 [segments, width]
};

// The share of token `index` in any of the means.
constexpr float pooling_weight(Pooling kind, int index, int count, float root_of_count) {
  const auto length = static_cast<float>(count);
  if (kind == Pooling::kWeightedMean) {
    return 2 * static_cast<float>(index + 1) / (length * (length + 1));
  }
  return 1 / (kind == Pooling::kRootMean ? root_of_count : length);
}

struct EncoderSpec {
  int heads = 0;  // 0: the ops will not attend
  int head_size = 0;
  float scale = 0;     // of query-key products
  int max_tokens = 0;  // that attend in one call
};

// All but attention take rows of any width; on a GPU, of any multiple of 8.
class EncoderOps : public Op {
 public:
  virtual void run(const LayerNormArguments& arguments) const = 0;
  virtual void run(const NonlinearityArguments& arguments) const = 0;
  virtual void run(const TableArguments& arguments) const = 0;
  virtual void run(const SegmentAttentionArguments& arguments) const = 0;
  virtual void run(const PoolingArguments& arguments) const = 0;
};

}  // namespace sapwood
