// BERT's model, which takes the longest token that fits, again and again; and its decoder.
#pragma once

#include <memory>

#include "text/tokenizer/decoder.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/word_model.h"

namespace sapwood::tokenization {

std::unique_ptr<WordModel> make_word_piece(const TokenizerFile& file, const Vocabulary& vocabulary);

Decoder::Step join_word_pieces(const Json& step);

}  // namespace sapwood::tokenization
