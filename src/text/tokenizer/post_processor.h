// The "post_processor" of tokenizer.json, which puts special tokens around a text or a pair.
#pragma once

#include "base/json.h"
#include "text/tokenizer/framing.h"

namespace sapwood::tokenization {

// Every id in the result is below `id_limit`.
Framings read_post_processor(const Json& component, TokenId id_limit);

}  // namespace sapwood::tokenization
