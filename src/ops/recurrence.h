// Linear attention: a short causal convolution, then a state of fixed size for each head.
//
// Each channel of queries, keys and values becomes silu(bias + the filter times its last kTaps
// inputs). Then, token by token, with S a head's float32 state [key_size, value_size]:
//
//   S = decay * S        S += key * update^T        output = S^T query + skip * value
//
// The rule derives decay and update from the token's `step`, to which `step_bias` has been added.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "ops/attention.h"

namespace sapwood {

enum class RecurrenceRule : uint8_t {
  // time = clamp(softplus(step)), decay = exp(-rate * time), update = time * value
  kMamba2,
  // Keys get length 1 and queries length 1 / sqrt(key_size). The decay is as above, and
  // update = sigmoid(strength) * (value - S^T key).
  kGatedDelta,
  // The same with a step, and so a decay, for each key channel. Every head has its own keys.
  kChannelDelta,
};

struct RecurrenceSpec {
  static constexpr int kTaps = 4;
  static constexpr float kLengthEpsilon = 1e-6F;  // added to a squared length

  RecurrenceRule rule = RecurrenceRule::kGatedDelta;
  int key_heads = 0;  // each serves a run of value heads
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  float least_time = 0;
  float most_time = std::numeric_limits<float>::infinity();
  float decay_floor = 0;  // if negative, decay = exp(floor * sigmoid(rate * step)) instead

  const float* filter = nullptr;       // [kTaps, channels] the oldest input's weights first
  const float* filter_bias = nullptr;  // [channels]
  const float* rates = nullptr;        // [value_heads]
  const float* step_bias = nullptr;    // [step_width]
  const float* skips = nullptr;        // [value_heads]

  constexpr bool is_delta() const { return rule != RecurrenceRule::kMamba2; }
  constexpr bool is_channelwise() const { return rule == RecurrenceRule::kChannelDelta; }
  constexpr int key_width() const { return key_heads * key_size; }
  constexpr int value_width() const { return value_heads * value_size; }
  constexpr int channels() const { return 2 * key_width() + value_width(); }
  constexpr int head_steps() const { return is_channelwise() ? key_size : 1; }
  constexpr int step_width() const { return value_heads * head_steps(); }

  // Where a value head finds its inputs among the channels.
  constexpr int query_column(int head) const { return head / (value_heads / key_heads) * key_size; }
  constexpr int key_column(int head) const { return key_width() + query_column(head); }
  constexpr int value_column(int head) const { return 2 * key_width() + head * value_size; }
};

// A row's one page is entry 0 of its page table. A row that starts at position 0 starts from zeros,
// whatever that page holds. All tensors are of the activation type.
struct RecurrenceArguments {
  const Batch& batch;
  int group = 0;
  PlaneView tails;  // the last kTaps - 1 inputs of the convolution
  PlaneView states;
  Tensor qkv;        // [tokens, channels]
  Tensor steps;      // [tokens, step_width]
  Tensor strengths;  // [tokens, value_heads] of a delta rule
  Tensor output;     // [tokens, value_width]
};

class RecurrenceOp : public Op {
 public:
  // The tails and the states of one layer.
  virtual std::vector<Plane> planes() const = 0;

  virtual void run(const RecurrenceArguments& arguments) const = 0;
};

}  // namespace sapwood
