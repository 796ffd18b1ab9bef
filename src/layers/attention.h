// The grouped-query self-attention sublayer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/linear.h"
#include "layers/norm.h"
#include "layers/rope.h"
#include "layers/stripes.h"

namespace sapwood {

struct AttentionSettings {
  int width = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;     // of query-key products
  float soft_cap = 0;  // 0: none
  int window = 0;      // 0: none
  std::optional<Rope> rope;
  std::optional<NormSettings> head_norm;  // of queries and keys
  bool qkv_bias = false;
  bool output_bias = false;
  bool sinks = false;
  bool output_gate = false;  // `q_proj` follows each head with the logits of its sigmoid gate
  std::vector<std::string> qkv_modules = {"q_proj", "k_proj", "v_proj"};
  int input_width = 0;  // if it is not `width`

  int query_width() const { return query_heads * head_size; }
  int kv_width() const { return kv_heads * head_size; }
};

class Attention {
 public:
  Attention(const Builder& builder, const AttentionSettings& settings);

  PendingProduct operator()(Step& step, const Normed& input) const;

 private:
  // `own` has this rank's heads.
  Attention(const Builder& builder, const AttentionSettings& settings,
            const AttentionSettings& own);

  void attend_in_stripes(Step& step, AttentionArguments arguments) const;

  Linear qkv_proj_;
  Linear o_proj_;
  std::unique_ptr<AttentionOp> op_;
  std::unique_ptr<OutputGateOp> gate_;  // null if there is none
  std::optional<Stripes> stripes_;
  int query_width_;
  int qkv_width_;
  RotaryId rotary_;  // not valid if nothing rotates
  int group_;
  ClaimId keys_;
  ClaimId values_;
};

}  // namespace sapwood
