// Mixtures of experts: choosing a few for each token, and running the chosen ones. These are two
// ops, so that tokens can travel to other ranks in between.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "format/tensor.h"
#include "format/weight.h"
#include "ops/norm.h"
#include "ops/op.h"
#include "ops/tunable.h"

namespace sapwood {

// What lies between the two products of a feed-forward network:
//
//   kSwiglu  g * sigmoid(slope * g) * (u + up_offset), with g = min(gate, limit) and
//            u = clamp(up, -limit, limit)
//   kRelu2   max(up, 0)^2, with no gate
//   kGeluTanh  as the Gate of that name; not in experts
struct Activation {
  enum class Kind : uint8_t { kSwiglu, kRelu2, kGeluTanh };

  Kind kind = Kind::kSwiglu;
  float limit = std::numeric_limits<float>::infinity();
  float slope = 1;
  float up_offset = 0;

  constexpr bool gated() const { return kind != Kind::kRelu2; }
  constexpr int projections() const { return gated() ? 2 : 1; }
  bool operator==(const Activation&) const = default;
};

// For dense networks whose activation no product applies: it is no `Gate`, or the two projections
// differ in format.
class ActivationOp : public Op {
 public:
  // `input` is [rows, projections * width], the gate first. Both are of the activation type.
  virtual void run(Tensor input, Tensor output) const = 0;
};

// Each token has a slot for each of its experts: the chosen ones, best first, then the shared ones.
struct Routing {
  int32_t* experts = nullptr;  // [tokens, slots]
  float* weights = nullptr;    // [tokens, slots]

  // That of the tokens from `token` on.
  constexpr Routing from(int token, int slots) const {
    return {experts + int64_t{token} * slots, weights + int64_t{token} * slots};
  }
};

inline constexpr int32_t kNoExpert = -1;

// The run of a layer's experts that an op has. A slot with any other, or with kNoExpert, adds
// nothing to the output.
struct HeldExperts {
  int first = 0;
  int count = 0;
  int layer_count = 0;  // 0: every slot has one of the op's own

  constexpr bool is_partial() const { return layer_count > 0; }
  // How many there are for a router to choose from.
  constexpr int choices() const { return is_partial() ? layer_count : count; }
  // Its index in the op, or kNoExpert.
  constexpr int32_t find(int32_t expert) const {
    return expert >= first && expert < first + count ? expert - first : int32_t{kNoExpert};
  }
};

// Experts are ranked by score plus bias, and weighted by score alone. Of equals, the first wins.
struct RouteSpec {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxGroups = 32;
  static constexpr int kMaxSlots = 32;

  enum class Score : uint8_t { kSoftmax, kSigmoid };

  int experts = 0;  // to choose from
  int chosen = 0;
  Score score = Score::kSoftmax;
  const float* bias = nullptr;  // [experts] in the back end's memory

  // Experts form equal groups, and only those of the best groups can be chosen. A group is ranked
  // by the sum of its best one or two experts.
  int groups = 1;
  int chosen_groups = 1;
  int group_leaders = 1;

  bool renormalize = false;  // so that the chosen weights sum to 1
  float scale = 1;           // of the chosen weights, after that

  // Every token also gets this many experts, numbered from `experts` on. They weigh 1, or with a
  // gate the sigmoid of one more logit.
  int shared = 0;
  bool shared_gate = false;

  constexpr int slots() const { return chosen + shared; }
  constexpr int logits() const { return experts + (shared_gate ? 1 : 0); }
};

class RouteOp : public Op {
 public:
  // `logits` is float32. Whatever they hold, NaN included, a token's experts exist and differ.
  virtual void run(Tensor logits, Routing routing) const = 0;
};

struct ExpertWeights {
  std::vector<WeightSource> projections;  // the gate, if any, then up: each [inner_width, width]
  WeightSource down;                      // [width, inner_width]
};

struct ExpertsSpec {
  std::vector<ExpertWeights> experts;  // may be read until `finish_loading` returns
  Activation activation;
  // In the back end's memory, or null.
  const float* projection_bias = nullptr;  // [experts, projections, inner_width]
  const float* down_bias = nullptr;        // [experts, width]
  int slots = 0;
  int max_tokens = 0;
  int first_expert = 0;  // see HeldExperts
  int layer_experts = 0;

  HeldExperts held() const {
    return {first_expert, static_cast<int>(experts.size()), layer_experts};
  }
  int width() const { return static_cast<int>(experts.front().down.rows()); }
  int inner_width() const { return static_cast<int>(experts.front().down.columns()); }
};

// As with a product, the norm before and the residual sum after belong to the op.
struct ExpertsArguments {
  Tensor input;  // [tokens, width] float32 with a norm, else of the activation type
  Norm norm;
  Routing routing;
  Tensor output;  // [tokens, width] float32
  bool accumulate = false;
};

// The weighted sum of each token's experts. It is taken in the order of the slots, so the same
// arguments always give the same bits.
class ExpertsOp : public Op {
 public:
  virtual void run(const ExpertsArguments& arguments) const = 0;

  // Null if there is nothing to choose.
  virtual Tunable* tunable() { return nullptr; }
};

}  // namespace sapwood
