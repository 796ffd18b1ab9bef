#include "text/tokenizer/detokenizer.h"

#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

namespace sapwood {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                         bool skip_special_tokens)
    : tokenizer_(&tokenizer),
      rules_(tokenizer.decoding_rules()),
      skip_special_tokens_(skip_special_tokens) {
  // Only the start of a text is treated specially, so the rest of the prompt does not matter.
  for (const TokenId token : prompt) {
    push(token);
    if (has_started_ && rules_.leading_strip_count == 0) {
      break;
    }
  }
  held_.clear();
}

std::string Detokenizer::push(TokenId token, bool is_never_skipped) {
  const std::string_view bytes = tokenizer_->token_bytes(token);
  if (bytes.empty() ||
      (skip_special_tokens_ && !is_never_skipped && tokenizer_->is_special(token))) {
    return {};
  }
  if (has_started_) {
    held_ += bytes;
  } else {
    held_ = tokenizer_->opening_bytes(token);
    has_started_ = true;
  }
  while (rules_.leading_strip_count > 0 && !held_.empty()) {
    if (held_.front() == rules_.leading_character) {
      held_.erase(0, 1);
      --rules_.leading_strip_count;
    } else {
      rules_.leading_strip_count = 0;
    }
  }
  return release(/*is_last=*/false);
}

std::string Detokenizer::finish() {
  return release(/*is_last=*/true);
}

std::string Detokenizer::release(bool is_last) {
  using enum Utf8Character::Status;
  std::string text = held_.substr(0, tokenization::valid_bytes(held_));
  std::string_view rest = std::string_view(held_).substr(text.size());
  while (!rest.empty()) {
    const Utf8Character character = decode_utf8(rest);
    if (character.status == kCutShort && !is_last) {
      break;
    }
    append_utf8(text, character.code);
    const bool one_byte = character.status != kValid && rules_.replaces_each_byte;
    rest.remove_prefix(one_byte ? 1 : character.bytes);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

}  // namespace sapwood
