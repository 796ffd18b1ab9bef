// Decodes a sequence as it grows.
#pragma once

#include <span>
#include <string>

#include "text/tokenizer/tokenizer.h"

namespace sapwood {

// Every piece is valid UTF-8: a split character is held back until it is whole.
class Detokenizer {
 public:
  // The text continues `prompt`, which decides such things as whether a leading space is kept.
  Detokenizer(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
              bool skip_special_tokens);

  std::string push(TokenId token);
  std::string finish();  // releases what was held back
};

}  // namespace sapwood
