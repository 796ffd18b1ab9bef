// Byte-pair encoding: a word starts as its characters, and neighbours merge in order of rank.
#pragma once

#include <memory>

#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/vocabulary.h"
#include "text/tokenizer/word_model.h"

namespace sapwood::tokenization {

// `vocabulary` must outlive the model.
std::unique_ptr<WordModel> make_bpe(const TokenizerFile& file, const Vocabulary& vocabulary);

}  // namespace sapwood::tokenization
