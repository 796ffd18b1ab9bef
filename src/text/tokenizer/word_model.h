// The "model" of tokenizer.json, which turns words into tokens.
#pragma once

#include <vector>

#include "base/id.h"
#include "text/tokenizer/words.h"

namespace sapwood::tokenization {

// Immutable, and safe to use from many threads.
class WordModel {
 public:
  virtual ~WordModel() = default;

  // Appends the tokens of every word.
  virtual void encode(const Words& words, std::vector<TokenId>& tokens) const = 0;
};

}  // namespace sapwood::tokenization
