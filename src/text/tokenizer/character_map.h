// The "Precompiled" normalizer: SentencePiece's table of replacements, as Hugging Face applies it.
#pragma once

#include "text/tokenizer/normalizer.h"

namespace sapwood::tokenization {

Normalizer::Step map_characters(const Json& step);

}  // namespace sapwood::tokenization
