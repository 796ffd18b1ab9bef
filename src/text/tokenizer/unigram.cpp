#include "text/tokenizer/unigram.h"

#include <algorithm>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/piece_trie.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

constexpr double kUnknownPenalty = 10;  // below the rarest token

// The last token of the best way to reach some byte of a word.
struct Arrival {
  double score = 0;
  TokenId token = kNoToken;
  uint32_t bytes = 0;
};

class Unigram final : public WordModel {
 public:
  Unigram(const TokenizerFile& file, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), pieces_(vocabulary, ""), scores_(file.scores) {
    const Json& model = file.components["model"];
    const Json& unknown = model["unk_id"];
    if (!unknown.is_integer() || unknown.as_integer() < 0 ||
        unknown.as_integer() >= std::ssize(scores_) || scores_.size() != file.ids.size()) {
      throw StartupError("Unigram needs a list of scored tokens, and an unk_id among them");
    }
    unknown_ = static_cast<TokenId>(unknown.as_integer());
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
    for (int byte = 0; byte < 256 && bool_field(model, "byte_fallback", false); ++byte) {
      byte_tokens_.push_back(vocabulary.find(sapwood::format("<0x{:02X}>", byte)));
    }
  }

  void encode(const Words& words, std::vector<TokenId>& tokens) const override {
    std::vector<Arrival> arrivals;
    for (const Span span : words.spans) {
      const std::string_view word = span.of(words.text);
      search(word, arrivals);
      const size_t before = tokens.size();
      walk_back(word, arrivals, tokens);
      std::reverse(tokens.begin() + static_cast<ptrdiff_t>(before), tokens.end());
    }
  }

 private:
  // Viterbi's algorithm. Among equals, the way whose last token is longest wins.
  void search(std::string_view word, std::vector<Arrival>& arrivals) const {
    arrivals.assign(word.size() + 1, {});
    for (size_t start = 0; start < word.size();) {
      const auto offer = [&](TokenId token, size_t bytes, double score) {
        Arrival& arrival = arrivals[start + bytes];
        const double total = arrivals[start].score + score;
        if (arrival.token == kNoToken || total > arrival.score) {
          arrival = {total, token, static_cast<uint32_t>(bytes)};
        }
      };
      const size_t character_bytes = first_character(word.substr(start)).bytes;
      bool is_known = false;
      pieces_.for_each_prefix(word.substr(start), [&](TokenId token, size_t bytes) {
        offer(token, bytes, scores_[token]);
        is_known |= bytes == character_bytes;
      });
      if (!is_known) {
        offer(unknown_, character_bytes, unknown_score_);
      }
      start += character_bytes;
    }
  }

  // Appends the tokens, last first. A run of unknown characters counts as one piece.
  void walk_back(std::string_view word, const std::vector<Arrival>& arrivals,
                 std::vector<TokenId>& tokens) const {
    for (size_t end = word.size(); end > 0;) {
      size_t start = end;
      while (arrivals[start].token == unknown_) {
        start -= arrivals[start].bytes;
      }
      if (start < end) {
        append_unknown_backwards(word.substr(start, end - start), tokens);
      } else {
        tokens.push_back(arrivals[end].token);
        start -= arrivals[end].bytes;
      }
      end = start;
    }
  }

  void append_unknown_backwards(std::string_view run, std::vector<TokenId>& tokens) const {
    const auto token_of = [this](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
    if (const TokenId whole = vocabulary_.find(run); whole != kNoToken) {
      tokens.push_back(whole);
    } else if (byte_tokens_.empty() || std::ranges::count(run, kNoToken, token_of) > 0) {
      tokens.push_back(unknown_);
    } else {
      std::transform(run.rbegin(), run.rend(), std::back_inserter(tokens), token_of);
    }
  }

  const Vocabulary& vocabulary_;
  PieceTrie pieces_;
  std::vector<double> scores_;  // by id
  TokenId unknown_ = kNoToken;
  double unknown_score_ = 0;
  std::vector<TokenId> byte_tokens_;  // empty without byte fallback
};

}  // namespace

std::unique_ptr<WordModel> make_unigram(const TokenizerFile& file, const Vocabulary& vocabulary) {
  return std::make_unique<Unigram>(file, vocabulary);
}

}  // namespace sapwood::tokenization
