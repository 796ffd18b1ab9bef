#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <utility>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/merges.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/word_cache.h"

namespace sapwood::tokenization {
namespace {

// The pairs of characters that meet where some merge joins its parts. Between any other two, no
// token can form, so a word may be cut there without changing its tokens. This is what lets a
// model with no pre-tokenizer, whose one word is the whole text, work on short, cached pieces.
class Seams {
 public:
  explicit Seams(const StringList& parts) {
    for (size_t index = 0; index < parts.size(); index += 2) {
      bits_.set(bit_of(last_character(parts[index]).code, first_character(parts[index + 1]).code));
    }
  }

  // A wrong yes is possible, and costs only a cut.
  bool may_join(char32_t left, char32_t right) const { return bits_[bit_of(left, right)]; }

 private:
  static constexpr int kHashBits = 20;

  static size_t bit_of(char32_t left, char32_t right) {
    return (uint64_t{left} << 21 | right) * 0x9e3779b97f4a7c15ULL >> (64 - kHashBits);
  }

  std::bitset<1 << kHashBits> bits_;
};

class Bpe final : public WordModel {
 public:
  Bpe(const Json& settings, const TokenizerFile& file, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        merges_(file.merge_parts, file.merge_ranking, vocabulary),
        seams_(file.merge_parts),
        ignores_merges_(bool_field(settings, "ignore_merges", false)),
        fuses_unknown_(bool_field(settings, "fuse_unk", false)) {
    index_characters();
    byte_tokens_.fill(kNoToken);
    if (bool_field(settings, "byte_fallback", false)) {
      for (int byte = 0; byte < 256; ++byte) {
        byte_tokens_[byte] = vocabulary.find(sapwood::format("<0x{:02X}>", byte));
      }
    }
    if (const std::string name = string_field(settings, "unk_token", ""); !name.empty()) {
      unknown_token_ = vocabulary.find(name);
    }
    const auto merges = [&](TokenId token) {
      return token != kNoToken && merges_.takes_part(token);
    };
    can_cut_ =
        !merges(unknown_token_) && std::none_of(byte_tokens_.begin(), byte_tokens_.end(), merges);
  }

  void encode(const Words& words, std::vector<TokenId>& tokens) const override {
    WordCache& cache = thread_cache();
    for (size_t index = 0; index < words.spans.size(); ++index) {
      if (index + kLookAhead < words.spans.size()) {
        cache.prefetch(words.spans[index + kLookAhead].of(words.text));
      }
      const std::string_view word = words.spans[index].of(words.text);
      if (word.size() <= kMaxUncutBytes || !can_cut_) {
        cache.encode(word, tokens, [&] {
          if (!append_whole(word, tokens)) {
            append_merged(word, tokens);
          }
        });
      } else if (!append_whole(word, tokens)) {
        append_in_pieces(word, cache, tokens);
      }
    }
  }

 private:
  static constexpr size_t kMaxUncutBytes = 48;
  static constexpr char32_t kIndexedCharacters = 0x10000;

  void index_characters() {
    character_tokens_.assign(kIndexedCharacters, kNoToken);
    for (TokenId token = 0; token < vocabulary_.id_limit(); ++token) {
      if (const std::string_view spelling = vocabulary_.spelling(token); !spelling.empty()) {
        const Character character = first_character(spelling);
        if (character.bytes == spelling.size() && character.code < kIndexedCharacters) {
          character_tokens_[character.code] = token;
        }
      }
    }
  }

  // Each thread has one cache, for the model that it used last.
  WordCache& thread_cache() const {
    thread_local WordCache cache;
    thread_local uint64_t owner = serial_;
    if (owner != serial_) {
      cache.clear();
      owner = serial_;
    }
    return cache;
  }

  // `character` is the first of `text`.
  TokenId token_of(Character character, std::string_view text) const {
    return character.code < kIndexedCharacters ? character_tokens_[character.code]
                                               : vocabulary_.find(text.substr(0, character.bytes));
  }

  bool append_whole(std::string_view word, std::vector<TokenId>& tokens) const {
    const TokenId token = ignores_merges_ ? vocabulary_.find(word) : kNoToken;
    if (token != kNoToken) {
      tokens.push_back(token);
    }
    return token != kNoToken;
  }

  void append_in_pieces(std::string_view word, WordCache& cache,
                        std::vector<TokenId>& tokens) const {
    while (!word.empty()) {
      const std::string_view piece = word.substr(0, first_piece_bytes(word));
      word.remove_prefix(piece.size());
      // The cache would confuse this piece with a whole word, which may skip the merges.
      if (ignores_merges_ && vocabulary_.find(piece) != kNoToken) {
        append_merged(piece, tokens);
      } else {
        cache.encode(piece, tokens, [&] { append_merged(piece, tokens); });
      }
    }
  }

  // A cut needs a symbol on its left, as an unknown character may be dropped, and a known
  // character on its right, as unknown ones may fuse.
  size_t first_piece_bytes(std::string_view word) const {
    char32_t previous = 0;
    bool follows_symbol = false;
    for (std::string_view rest = word; !rest.empty();) {
      const Character character = first_character(rest);
      const bool is_known = token_of(character, rest) != kNoToken;
      if (follows_symbol && is_known && !seams_.may_join(previous, character.code)) {
        return word.size() - rest.size();
      }
      previous = character.code;
      follows_symbol = is_known || unknown_token_ != kNoToken;
      rest.remove_prefix(character.bytes);
    }
    return word.size();
  }

  void append_merged(std::string_view word, std::vector<TokenId>& tokens) const {
    const size_t start = tokens.size();
    append_symbols(word, tokens);
    tokens.resize(start + merges_.apply(std::span(tokens).subspan(start)));
  }

  // As in Hugging Face, the unknown token is written late: byte tokens overtake it.
  void append_symbols(std::string_view word, std::vector<TokenId>& symbols) const {
    bool owes_unknown = false;
    while (!word.empty()) {
      const Character character = first_character(word);
      if (const TokenId token = token_of(character, word); token != kNoToken) {
        if (std::exchange(owes_unknown, false)) {
          symbols.push_back(unknown_token_);
        }
        symbols.push_back(token);
      } else if (!append_bytes(word.substr(0, character.bytes), symbols) &&
                 unknown_token_ != kNoToken) {
        if (std::exchange(owes_unknown, true) && !fuses_unknown_) {
          symbols.push_back(unknown_token_);
        }
      }
      word.remove_prefix(character.bytes);
    }
    if (owes_unknown) {
      symbols.push_back(unknown_token_);
    }
  }

  // Appends all or none.
  bool append_bytes(std::string_view bytes, std::vector<TokenId>& symbols) const {
    const size_t start = symbols.size();
    for (const char byte : bytes) {
      symbols.push_back(byte_tokens_[static_cast<uint8_t>(byte)]);
      if (symbols.back() == kNoToken) {
        symbols.resize(start);
        return false;
      }
    }
    return true;
  }

  static inline std::atomic<uint64_t> next_serial_ = 0;

  const uint64_t serial_ = next_serial_++;
  const Vocabulary& vocabulary_;
  Merges merges_;
  Seams seams_;
  bool ignores_merges_;
  bool fuses_unknown_;
  bool can_cut_;  // seams are between characters, so they miss merges of byte or unknown tokens
  TokenId unknown_token_ = kNoToken;
  std::vector<TokenId> character_tokens_;  // by code
  std::array<TokenId, 256> byte_tokens_;
};

}  // namespace

std::unique_ptr<WordModel> make_bpe(const TokenizerFile& file, const Vocabulary& vocabulary) {
  const Json& settings = file.components["model"];
  for (const std::string_view affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!string_field(settings, affix, "").empty()) {
      throw StartupError("BPE with {} is not supported", affix);
    }
  }
  if (settings["dropout"].is_number() && settings["dropout"].as_number() != 0) {
    throw StartupError("BPE with dropout is not supported");
  }
  return std::make_unique<Bpe>(settings, file, vocabulary);
}

}  // namespace sapwood::tokenization
