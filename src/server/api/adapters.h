// How a request chooses a LoRA adapter.
#pragma once

#include <string_view>

#include "server/api/routes.h"

namespace sapwood {

// Reads `lora_path`. As in SGLang, an adapter that OpenAI's `model` names goes before it.
void read_adapter(Call& call, Fields& fields, Generation& generation, std::string_view model = "");

}  // namespace sapwood
