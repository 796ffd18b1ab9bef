// BERT's normalizer: it drops control characters, sets ideographs apart, and may strip accents and
// lower the case.
#pragma once

#include "text/tokenizer/normalizer.h"

namespace sapwood::tokenization {

Normalizer::Step normalize_as_bert(const Json& step);

}  // namespace sapwood::tokenization
