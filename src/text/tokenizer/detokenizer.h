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

  std::string push(TokenId token, bool is_never_skipped = false);
  std::string finish();  // releases what was held back

 private:
  std::string release(bool is_last);

  const Tokenizer* tokenizer_;
  DecodingRules rules_;  // its strip count falls to 0 as the text gets under way
  bool skip_special_tokens_;
  bool has_started_ = false;
  std::string held_;  // between calls, at most the first three bytes of a character
};

}  // namespace sapwood
