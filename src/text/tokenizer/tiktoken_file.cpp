#include "text/tokenizer/tiktoken_file.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>

#include "base/base64.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/unicode.h"

namespace sapwood::tokenization {
namespace {

// Ids after the ranks, each of which is a special token whether or not the config names it.
constexpr int kReservedTokens = 256;

std::string word_pattern() {
  return sapwood::format(
      R"([\p{{Han}}]+|{0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*)"
      R"(|\s*[\r\n]+|\s+(?!\S)|\s+)",
      R"([^\r\n\p{L}\p{N}]?)",                           // what may lead a word
      R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])",  // its upper-case start
      R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])",        // its lower-case rest
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)");
}

// A line is a token in base64, a space and its rank, which is also its id.
bool read_token(std::string_view line, TokenizerFile& file) {
  const size_t space = std::min(line.find(' '), line.size() - 1);
  const std::optional<std::string> bytes = decode_base64(line.substr(0, space));
  const std::string_view digits = line.substr(space + 1);
  TokenId rank = kNoToken;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), rank).ptr;
  if (!bytes || bytes->empty() || line[space] != ' ' || end != digits.data() + digits.size() ||
      rank < 0 || rank > kMaxTokenId) {
    return false;
  }
  Words token{{*bytes}, {{0, bytes->size()}}};
  spell_bytes(token);
  file.spellings.push_back(token.text);
  file.ids.push_back(rank);
  return true;
}

void read_tokens(std::string_view text, TokenizerFile& file) {
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!line.empty() && !read_token(line, file)) {
      throw StartupError("line {} is not a token in base64, a space and a rank", number);
    }
  }
}

// Any two tokens merge if together they spell a third, at that one's rank.
void derive_merges(const Vocabulary& vocabulary, StringList& parts) {
  int single_bytes = 0;
  for (TokenId token = 0; token < vocabulary.id_limit(); ++token) {
    const std::string_view spelling = vocabulary.spelling(token);
    if (spelling.empty()) {
      throw StartupError("no token has rank {}", token);
    }
    size_t cut = first_character(spelling).bytes;
    single_bytes += cut == spelling.size() ? 1 : 0;
    for (; cut < spelling.size(); cut += first_character(spelling.substr(cut)).bytes) {
      if (vocabulary.find(spelling.substr(0, cut)) != kNoToken &&
          vocabulary.find(spelling.substr(cut)) != kNoToken) {
        parts.push_back(spelling.substr(0, cut));
        parts.push_back(spelling.substr(cut));
      }
    }
  }
  if (single_bytes < 256) {
    throw StartupError("only {} of the 256 bytes are tokens", single_bytes);
  }
}

// Added tokens take their ids in order, so the unnamed ones must be listed too.
Json list_special_tokens(const Json& config, TokenId first) {
  const Json& named = config["added_tokens_decoder"];
  if (!named.is_object()) {
    throw StartupError(
        "tokenizer_config.json must name its special tokens in added_tokens_decoder");
  }
  TokenId limit = first + kReservedTokens;
  for (const auto& [key, description] : named.as_object()) {
    TokenId id = kNoToken;
    std::from_chars(key.data(), key.data() + key.size(), id);
    // The first K2 releases reserve two more.
    if (id < first || id >= first + kReservedTokens + 2) {
      throw StartupError("tokenizer_config.json adds token {}, which is not among the {} after {}",
                         key, kReservedTokens, first - 1);
    }
    limit = std::max(limit, id + 1);
  }
  Json::Array tokens;
  for (TokenId id = first; id < limit; ++id) {
    const Json* description = named.find(std::to_string(id));
    tokens.push_back(description != nullptr
                         ? *description
                         : Json::object({{"content", sapwood::format("<|reserved_token_{}|>", id)},
                                         {"special", true}}));
  }
  return tokens;
}

}  // namespace

TokenizerFile parse_tiktoken_file(std::string_view text, const Json& config) {
  // Other publishers use the same file with other patterns.
  const std::string tokenizer_class = string_field(config, "tokenizer_class", "TikTokenTokenizer");
  if (tokenizer_class != "TikTokenTokenizer") {
    throw StartupError("only Kimi's TikTokenTokenizer is supported, not {}", tokenizer_class);
  }
  TokenizerFile file;
  read_tokens(text, file);
  const Vocabulary vocabulary(file.spellings, file.ids);
  derive_merges(vocabulary, file.merge_parts);

  const Json split =
      Json::object({{"type", "Split"}, {"pattern", Json::object({{"Regex", word_pattern()}})}});
  const Json bytes =
      Json::object({{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}});
  file.components = Json::object({
      {"model", Json::object({{"type", "BPE"}, {"ignore_merges", true}})},
      {"pre_tokenizer",
       Json::object({{"type", "Sequence"}, {"pretokenizers", Json::array({split, bytes})}})},
      {"decoder", bytes},
      {"added_tokens", list_special_tokens(config, vocabulary.count())},
  });
  file.merge_ranking = MergeRanking::kByResult;
  return file;
}

}  // namespace sapwood::tokenization
