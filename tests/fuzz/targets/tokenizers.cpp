// tokenizer.json, with tokenizer_config.json and a text to encode as two more members of it; or,
// if the input is no object, tiktoken.model.
#include "fuzz/targets/tokenizers.h"

#include <algorithm>

#include "base/base64.h"
#include "base/utf8.h"
#include "fuzz/target.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_file.h"

namespace sapwood::fuzz {

void try_tokenizer(std::string_view file, const Json& config, std::string_view text,
                   std::string_view name) {
  const std::unique_ptr<Tokenizer> tokenizer = Tokenizer::parse(file, config, name);
  const std::vector<TokenId> tokens = tokenizer->encode(text, /*add_special_tokens=*/true);
  const auto exists = [&](TokenId token) { return token >= 0 && token < tokenizer->size(); };
  const TypedTokens pair = tokenizer->framings().pair.apply(tokens, tokens, tokens.size());
  SAPWOOD_CHECK(std::ranges::all_of(tokens, exists) && std::ranges::all_of(pair.tokens, exists));
  SAPWOOD_CHECK(!tokenizer->eos_token() || exists(*tokenizer->eos_token()));
  SAPWOOD_CHECK(tokens == tokenizer->encode(text, true));  // now from the cache of words
  SAPWOOD_CHECK(is_valid_utf8(tokenizer->decode(tokens, /*skip_special_tokens=*/true)));
  Detokenizer detokenizer(*tokenizer, tokens, /*skip_special_tokens=*/false);
  for (TokenId token = -1; token <= std::min(tokenizer->size(), 32); ++token) {
    SAPWOOD_CHECK(is_valid_utf8(detokenizer.push(token)));
  }
  SAPWOOD_CHECK(is_valid_utf8(detokenizer.finish()));
}

namespace {

constexpr std::string_view kText = " ab Aé中<s> a12,b\n\xff";

// Tables are indexed by id, so a large one is allowed, and only makes a run slow.
bool has_large_ids(std::string_view input) {
  constexpr int kMostDigits = 4;
  int digits = 0;
  for (const char byte : input) {
    const bool is_digit = byte >= '0' && byte <= '9';
    if (!is_digit && digits > kMostDigits && digits <= 8) {
      return true;
    }
    digits = is_digit ? digits + 1 : 0;
  }
  return false;
}

bool run(std::string_view input) {
  if (has_large_ids(input)) {
    return false;
  }
  try {
    if (!input.starts_with('{')) {
      const Json config = Json::object({{"added_tokens_decoder", Json::object()}});
      try_tokenizer(input, config, kText, "tiktoken.model");
      return true;
    }
    const Json file = tokenization::parse_tokenizer_file(input).components;
    try_tokenizer(input, file["config"].is_object() ? file["config"] : Json::object(),
                  file["text"].is_string() ? file["text"].as_string() : kText);
    return true;
  } catch (const StartupError&) {
    return false;
  }
}

constexpr std::string_view kParts = R"({
  "model": [
    {"type": "BPE", "unk_token": "<s>", "byte_fallback": true, "fuse_unk": true,
     "ignore_merges": false, "vocab": {"<s>": 0, "a": 1, "b": 2, "ab": 3, "▁": 4, "<0xE4>": 5},
     "merges": [["a", "b"]]},
    {"continuing_subword_prefix": "", "end_of_word_suffix": null, "dropout": null,
     "vocab": {"<s>": 0, "Ġ": 1, "a": 2, "Ġa": 3, "aa": 4}, "merges": ["Ġ a", "a a"]},
    {"type": "WordPiece", "unk_token": "<s>", "continuing_subword_prefix": "##",
     "max_input_chars_per_word": 9, "vocab": {"<s>": 0, "a": 1, "##b": 2, ",": 3}},
    {"type": "Unigram", "unk_id": 0, "byte_fallback": false,
     "vocab": [["<s>", 0], ["▁", -1.5], ["a", -2], ["ab", -3], ["<0x0A>", 0]]}],
  "normalizer": [
    {"type": "Sequence", "normalizers": [{"type": "NFKD"}, {"type": "StripAccents"},
                                         {"type": "Lowercase"}, {"type": "NFC"}]},
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"Regex": " {2,}|\\h"}, "content": "▁"},
    {"type": "Strip", "strip_left": true, "strip_right": true},
    {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
     "strip_accents": null, "lowercase": true},
    {"type": "Precompiled", "precompiled_charsmap": "DAAAAACAAABhDQAAAAAAgGIA"}],
  "pre_tokenizer": [
    {"type": "ByteLevel", "add_prefix_space": true, "use_regex": true},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
    {"type": "Split", "behavior": "MergedWithNext", "invert": false,
     "pattern": {"Regex": "(?i:'s)|[\\p{L}&&[^\\p{Han}]]+|\\d{1,3}|\\s+(?!\\S)|[^\\w\\x41-\\u005a]"}},
    {"type": "Split", "behavior": "Removed", "invert": true, "pattern": {"String": "a"}},
    {"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "Whitespace"},
      {"type": "Punctuation", "behavior": "Contiguous"}, {"type": "WhitespaceSplit"}]},
    {"type": "BertPreTokenizer"}, {"type": "CharDelimiterSplit", "delimiter": ","}],
  "decoder": [
    {"type": "ByteLevel"}, {"type": "WordPiece", "prefix": "##", "cleanup": true},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}, null],
  "post_processor": [
    {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [0]}},
     "single": [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A"}}],
     "pair": [{"Sequence": {"id": "A"}}, {"Sequence": {"id": "B", "type_id": 1}}]},
    {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["a", 1]},
    {"type": "Sequence", "processors": [
      {"type": "ByteLevel"}, {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["a", 1]}]}],
  "added_tokens": [
    [{"id": 0, "content": "<s>", "special": true, "lstrip": true, "rstrip": true}],
    [{"id": 9, "content": "Aé", "normalized": true, "single_word": true}]],
  "config": [
    {"eos_token": {"content": "<s>"}, "additional_special_tokens": ["12"]},
    {"added_tokens_decoder": {"0": {"content": "<s>"}}, "bos_token": "b\n",
     "extra_special_tokens": {"x_token": ","}}, {}],
  "text": [" ab Aé中<s> a12,b\n", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa İ\u0301\u0000 \t<s>"]})";

// Every part is in some seed.
Texts seeds() {
  const Json parts = *Json::parse(kParts);
  Texts seeds;
  for (size_t index = 0; index < 12; ++index) {
    Json file = Json::object();
    for (const auto& [name, choices] : parts.as_object()) {
      file.set(name, choices.as_array()[index % choices.as_array().size()]);
    }
    seeds.push_back(file.dump());
  }
  std::string& ranks = seeds.emplace_back();
  for (int byte = 0; byte < 256; ++byte) {
    ranks += format("{} {}\n", encode_base64(std::string(1, static_cast<char>(byte))), byte);
  }
  ranks += format("{} 256\n", encode_base64("ab"));
  return seeds;
}

Texts words() {
  return split_words(
      R"(Isolated MergedWithPrevious never NFD NFKC \K \C \X \b \Q \E (?= (?<= (?R) (?x)
                        (*ACCEPT) (a*)* [[:alpha:]] \p{ && [^ {,3} ++ $ ^ \z <0x00> <0xFF>)");
}

}  // namespace

const Target kTokenizers{"tokenizers", run, seeds, words};

}  // namespace sapwood::fuzz
