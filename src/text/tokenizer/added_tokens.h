// Tokens that are found in the text as they are, before the model sees what lies between them.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/vocabulary.h"

namespace sapwood::tokenization {

struct AddedToken {
  std::string spelling;  // its content, normalized if it is sought in normalized text
  TokenId id;
  bool special;
  bool normalized;
  bool single_word;  // matches only between characters that are not part of a word
  bool strips_left;  // takes the white space on that side with it
  bool strips_right;
};

using AddedTokens = std::map<std::string, AddedToken, std::less<>>;  // by content

// Those of tokenizer.json, then those that transformers adds from tokenizer_config.json.
AddedTokens read_added_tokens(const Json& components, const Json& config,
                              const Vocabulary& vocabulary, const Normalizer& normalizer);

// The content of a token that a config gives as a string or as an object; else empty.
std::string_view content_of(const Json& token);

// Finds either the normalized added tokens or the others: leftmost first, then longest.
class AddedTokenFinder {
 public:
  struct Part {
    Span span;
    TokenId token;  // kNoToken for the text between added tokens, which is never empty
  };

  // `tokens` must outlive the finder.
  AddedTokenFinder(const AddedTokens& tokens, bool normalized);

  std::vector<Part> split(std::string_view text) const;

 private:
  // A trie. Links are indexes, and 0 is none.
  struct Node {
    char byte = 0;
    int first_child = 0;
    int next_sibling = 0;
    const AddedToken* token = nullptr;
  };

  void insert(const AddedToken& token);
  int child(int parent, char byte) const;
  const AddedToken* longest_at(std::string_view text) const;

  std::array<int, 256> roots_{};  // by first byte
  std::vector<Node> nodes_ = {Node{}};
};

}  // namespace sapwood::tokenization
