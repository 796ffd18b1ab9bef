// A LoRA adapter as the PEFT library saves it.
#pragma once

#include <map>
#include <string>

#include "format/weight.h"

namespace sapwood {

// The module computes base(x) + scale * up * (down * x).
struct PeftModule {
  WeightSource down;  // lora_A: [rank, inputs]
  WeightSource up;    // lora_B: [outputs, rank]
  float scale = 0;
  // A module for all experts has down as [members, rank, inputs] and up as [outputs, rank,
  // members].
  int members = 1;

  int rank() const { return static_cast<int>(down.rows()) / members; }
};

// By their usual names within the language model: "layers.3.self_attn.q_proj", "lm_head".
using PeftAdapter = std::map<std::string, PeftModule>;

// Mixtral's modules have two sets of names. This gives those that all other families use.
std::string usual_module_name(std::string name);

// Reads no values yet. Throws a StartupError that names any setting or tensor that plain LoRA on
// a language model does not have.
PeftAdapter open_peft_adapter(const std::string& path_or_id);

}  // namespace sapwood
