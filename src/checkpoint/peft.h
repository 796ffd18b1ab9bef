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

  int rank() const { return static_cast<int>(down.rows()); }
};

// By their names within the stack of layers: "layers.3.self_attn.q_proj".
using PeftAdapter = std::map<std::string, PeftModule>;

// Reads no values yet. Throws a StartupError that names any setting or tensor that plain LoRA on
// the layers of a language model does not have.
PeftAdapter open_peft_adapter(const std::string& path_or_id);

}  // namespace sapwood
