// Byte-pair encoding: a word starts as its characters, and neighbours merge in order of rank.
#pragma once

#include <memory>

#include "base/json.h"
#include "text/tokenizer/vocabulary.h"
#include "text/tokenizer/word_model.h"

namespace sapwood::tokenization {

// `vocabulary` must outlive the model.
std::unique_ptr<WordModel> make_bpe(const Json& settings, const StringList& merge_parts,
                                    const Vocabulary& vocabulary);

}  // namespace sapwood::tokenization
