// Text to token ids and back, as Hugging Face's tokenizer.json describes.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/id.h"
#include "text/tokenizer/framing.h"

namespace sapwood {

class Json;

// What a decoder does besides laying the bytes of tokens end to end.
struct DecodingRules {
  char leading_character = ' ';
  int leading_strip_count = 0;      // how many of `leading_character` the start of a text loses
  bool replaces_each_byte = false;  // a broken character becomes a U+FFFD per byte, not one in all
};

// Immutable, and safe to use from many threads.
class Tokenizer {
 public:
  static bool exists_in(const std::filesystem::path& folder);

  // Reads tokenizer.json, or else tiktoken.model, and tokenizer_config.json. Throws a StartupError
  // for what it cannot follow.
  static std::unique_ptr<Tokenizer> load(const std::filesystem::path& folder);
  // From the text and the config themselves, which came from `path`.
  static std::unique_ptr<Tokenizer> parse(std::string_view text, const Json& config,
                                          const std::filesystem::path& path);

  virtual ~Tokenizer() = default;

  virtual std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const = 0;

  // What `add_special_tokens` adds, and its counterpart for a pair of texts.
  virtual const Framings& framings() const {
    static const Framings kBare;
    return kBare;
  }

  // Always valid UTF-8. Ids that the tokenizer lacks decode to nothing.
  virtual std::string decode(std::span<const TokenId> tokens, bool skip_special_tokens) const = 0;

  // The bytes that a token stands for in the middle of a text, which may be part of a character.
  virtual std::string_view token_bytes(TokenId token) const = 0;

  // The bytes that it stands for as the first token of a text.
  virtual std::string opening_bytes(TokenId token) const { return std::string(token_bytes(token)); }
  virtual DecodingRules decoding_rules() const { return {}; }

  virtual bool is_special(TokenId token) const = 0;
  virtual std::optional<TokenId> find_token(std::string_view content) const = 0;
  virtual std::optional<TokenId> eos_token() const = 0;
  virtual int size() const = 0;
};

}  // namespace sapwood
