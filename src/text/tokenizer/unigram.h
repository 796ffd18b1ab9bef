// SentencePiece's model: each token has a log-probability, and a word is cut the likeliest way.
#pragma once

#include <memory>

#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/word_model.h"

namespace sapwood::tokenization {

// The vocabulary must outlive the model.
std::unique_ptr<WordModel> make_unigram(const TokenizerFile& file, const Vocabulary& vocabulary);

}  // namespace sapwood::tokenization
