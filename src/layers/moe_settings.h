// What a mixture of experts is made of, and the ways in which configs spell it.
#pragma once

#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "checkpoint/config.h"
#include "ops/moe.h"

namespace sapwood {

// Names within the sublayer's module.
struct MoeNames {
  std::string router = "gate";
  std::string shared = "shared_experts";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

struct MoeSettings {
  int width = 0;
  int router_width = 0;  // if the router reads other rows than the experts
  int inner_width = 0;   // of a routed expert
  int shared_width = 0;  // of the expert that every token takes; 0: none
  Activation activation;
  RouteSpec route;               // but for `bias` and `shared`, which the layer fills in
  bool correction_bias = false;  // the router has an `e_score_correction_bias`
  // As in gpt-oss: biases on the router and the experts, and weights stored [expert, input, output]
  // with gate and up alternating.
  bool biased_and_transposed = false;
  MoeNames names;

  // The shared expert runs as this many experts of the routed size.
  int shared_parts() const { return ceil_div(shared_width, inner_width); }
};

// Each throws a StartupError for a bad value. Keys that have no default here are required.

// The top experts by softmax, renormalized. `inner_key` names the width of one.
MoeSettings read_softmax_moe(const Config& config, std::string_view inner_key);

// Softmax with `norm_topk_prob` (false), and optionally the shared expert behind a sigmoid gate.
MoeSettings read_qwen_moe(const Config& config, bool has_shared_expert);

// Softmax, in groups that their best expert ranks if `topk_method` asks for it.
MoeSettings read_deepseek_v2_moe(const Config& config);

// Sigmoid with a correction bias, in groups that their best two experts rank; also GLM's, Kimi's
// and Nemotron's. Defaults: `norm_topk_prob` true; `n_group`, `topk_group`, `n_shared_experts` and
// `routed_scaling_factor` 1. `moe_shared_expert_intermediate_size` overrides the shared width.
MoeSettings read_deepseek_v3_moe(const Config& config);

// Whether a layer of a Qwen model has experts, by `decoder_sparse_step` and `mlp_only_layers`.
bool is_sparse_qwen_layer(const Config& config, int layer);

}  // namespace sapwood
