#include "text/tokenizer/word_piece.h"

#include <algorithm>
#include <utility>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/piece_trie.h"

namespace sapwood::tokenization {
namespace {

// English punctuation and contractions lose the space before them.
constexpr std::pair<std::string_view, std::string_view> kCleanups[] = {
    {" .", "."},   {" ?", "?"},     {" !", "!"},    {" ,", ","},
    {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},  {" do not", " don't"},
    {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};

class WordPiece final : public WordModel {
 public:
  WordPiece(const Json& model, const Vocabulary& vocabulary)
      : openers_(vocabulary, ""),
        continuations_(vocabulary, string_field(model, "continuing_subword_prefix")),
        unknown_(vocabulary.find(string_field(model, "unk_token"))),
        max_characters_(count_field(model, "max_input_chars_per_word")) {
    if (unknown_ == kNoToken) {
      throw StartupError("the unk_token of WordPiece is not in its vocabulary");
    }
  }

  void encode(const Words& words, std::vector<TokenId>& tokens) const override {
    for (const Span span : words.spans) {
      const size_t before = tokens.size();
      if (!append_pieces(span.of(words.text), tokens)) {
        tokens.resize(before);
        tokens.push_back(unknown_);
      }
    }
  }

 private:
  bool append_pieces(std::string_view word, std::vector<TokenId>& tokens) const {
    const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
    if (std::ranges::count_if(word, starts_character) > max_characters_) {
      return false;
    }
    for (const PieceTrie* pieces = &openers_; !word.empty(); pieces = &continuations_) {
      std::pair<TokenId, size_t> longest{kNoToken, 0};
      pieces->for_each_prefix(word, [&](TokenId token, size_t bytes) { longest = {token, bytes}; });
      if (longest.first == kNoToken) {
        return false;
      }
      tokens.push_back(longest.first);
      word.remove_prefix(longest.second);
    }
    return true;
  }

  PieceTrie openers_;
  PieceTrie continuations_;
  TokenId unknown_;
  int max_characters_;
};

}  // namespace

std::unique_ptr<WordModel> make_word_piece(const TokenizerFile& file,
                                           const Vocabulary& vocabulary) {
  return std::make_unique<WordPiece>(file.components["model"], vocabulary);
}

Decoder::Step join_word_pieces(const Json& step) {
  return [prefix = string_field(step, "prefix", "##"), cleans = bool_field(step, "cleanup", true)](
             std::string& token, bool is_first) {
    if (!is_first) {
      token = token.starts_with(prefix) ? token.substr(prefix.size()) : ' ' + token;
    }
    for (const auto& [dirty, clean] : kCleanups) {
      for (size_t place = token.find(dirty); cleans && place != std::string::npos;
           place = token.find(dirty, place + clean.size())) {
        token.replace(place, dirty.size(), clean);
      }
    }
  };
}

}  // namespace sapwood::tokenization
