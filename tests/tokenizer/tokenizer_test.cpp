// Loading, refusals and incremental decoding. The Python tests beside this compare with Hugging
// Face.
#include "text/tokenizer/tokenizer.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/arithmetic.h"
#include "base/json.h"
#include "base/utf8.h"
#include "support/startup.h"
#include "text/tokenizer/detokenizer.h"

namespace sapwood {
namespace {

using Tokens = std::vector<TokenId>;

enum : TokenId { kUnknown, kSpace, kA, kB, kAb, kSpaceAb, kAa, kE4, kB8, kAd, kNewline, kEnd };

constexpr std::string_view kByteFallback = R"({
  "added_tokens": [{"id": 11, "content": "</s>", "special": true}],
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": false},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true,
    "vocab": {"<unk>": 0, "▁": 1, "a": 2, "b": 3, "ab": 4, "▁ab": 5, "aa": 6,
              "<0xE4>": 7, "<0xB8>": 8, "<0xAD>": 9, "<0x0A>": 10},
    "merges": [["a", "b"], ["▁", "ab"], ["a", "a"]]}})";

std::unique_ptr<Tokenizer> load(std::string_view source) {
  const TemporaryFolder folder;
  folder.write("tokenizer.json", source);
  folder.write("tokenizer_config.json", R"({"eos_token": {"content": "</s>"}})");
  return Tokenizer::load(folder.path());
}

std::string edited(std::string_view old_text, std::string_view new_text) {
  std::string source(kByteFallback);
  return source.replace(source.find(old_text), old_text.size(), new_text);
}

std::string with(std::string_view component, std::string_view value) {
  Json source = *Json::parse(kByteFallback);
  source.set(component, *Json::parse(value));
  return source.dump();
}

std::string splitting_at(std::string_view regex) {
  const Json pattern = Json::object({{"Regex", regex}});
  return with("pre_tokenizer", Json::object({{"type", "Split"}, {"pattern", pattern}}).dump());
}

TEST(Tokenizer, DescribesItsTokens) {
  const auto tokenizer = load(kByteFallback);
  EXPECT_EQ(tokenizer->size(), kEnd + 1);
  EXPECT_EQ(tokenizer->eos_token(), kEnd);
  EXPECT_EQ(tokenizer->find_token("▁ab"), kSpaceAb);
  EXPECT_EQ(tokenizer->find_token("ba"), std::nullopt);
  EXPECT_EQ(tokenizer->token_bytes(kSpaceAb), " ab");
  EXPECT_EQ(tokenizer->token_bytes(kE4), "\xe4");
  EXPECT_TRUE(tokenizer->is_special(kEnd));
  EXPECT_FALSE(tokenizer->is_special(kA));
}

TEST(Tokenizer, IdsThatItLacksDecodeToNothing) {
  const auto tokenizer = load(edited(R"("aa": 6)", R"("aa": 40)"));
  EXPECT_EQ(tokenizer->decode(Tokens{-1, 6, 41, kSpaceAb, 1 << 30, 40}, false), "abaa");
}

TEST(Tokenizer, BadBytesAreEncodedAsReplacementCharacters) {
  const auto tokenizer = load(kByteFallback);
  EXPECT_EQ(tokenizer->encode("ab\xff\xe4\xb8", false), (Tokens{kSpaceAb, kUnknown, kUnknown}));
}

TEST(Tokenizer, MergesOfByteTokensAreFollowedInLongWords) {
  std::string source = edited(R"("aa": 6)", R"("<0x0A>a": 6)");
  source.replace(source.find(R"(["a", "a"])"), 10, R"(["<0x0A>", "a"])");
  EXPECT_EQ(load(source)->encode(std::string(100, 'b') + "\na", false).back(), 6);
}

TEST(Tokenizer, MegabyteRunsNeedNeitherQuadraticTimeNorADeepStack) {
  constexpr size_t kLength = 1 << 20;
  for (const auto* regex : {R"([\p{L}&&[^\p{Han}]]+)", R"(\s*[\r\n]+|\s+(?!\S))", R"(\s+$)"}) {
    const auto tokenizer = load(splitting_at(regex));
    EXPECT_EQ(tokenizer->encode("b" + std::string(kLength, 'a'), false).size(), kLength / 2 + 1);
    EXPECT_EQ(tokenizer->encode(std::string(kLength, ' ') + "b", false).size(), kLength + 1);
  }
  std::string marks;
  while (marks.size() < kLength) {
    marks += "\u0301\u0323";  // out of canonical order
  }
  const auto tokenizer = load(with("normalizer", R"({"type": "NFC"})"));
  EXPECT_EQ(tokenizer->encode(marks, false).size(), kLength / 2 + 1);
}

TEST(Tokenizer, ThreadsAndTokenizersDoNotShareCachedWords) {
  const auto merging = load(kByteFallback);
  const auto other = load(edited(R"(["a", "b"], )", ""));
  const auto work = [&] {
    for (int round = 0; round < 50; ++round) {
      EXPECT_EQ(merging->encode("ab", false), Tokens{kSpaceAb});
      EXPECT_EQ(other->encode("ab", false), (Tokens{kSpace, kA, kB}));
    }
  };
  const std::jthread first(work);
  const std::jthread second(work);
}

TEST(Tokenizer, WhatCannotBeFollowedIsRefusedByName) {
  const std::pair<std::string, std::string_view> cases[] = {
      {with("model", R"({"type": "Unigram", "vocab": [["a", 0.5]]})"), "Unigram"},
      {with("normalizer", R"({"type": "Precompiled"})"), "Precompiled"},
      {with("normalizer", R"({"type": "Prepend", "prepend": 1})"), R"("prepend" of Prepend)"},
      {with("pre_tokenizer", R"({"type": "UnicodeScripts"})"), "UnicodeScripts"},
      {with("pre_tokenizer", R"({"type": "Punctuation", "behavior": "Odd"})"), "Odd"},
      {with("decoder", R"({"type": "CTC"})"), "CTC"},
      {with("post_processor", R"({"type": "BertProcessing", "cls": ["x", 99]})"), "99"},
      {with("post_processor", R"({"type": "TemplateProcessing", "single": []})"), "0 times"},
      {edited(R"("stop": 0)", R"("stop": 1)"), "after Fuse"},
      {edited(R"("byte_fallback")", R"("dropout": 0.1, "byte_fallback")"), "dropout"},
      {edited(R"("unk_token")", R"("end_of_word_suffix")"), "end_of_word_suffix"},
      {edited(R"(["a", "a"])", R"(["b", "a"])"), R"(needs "ba")"},
      {edited(R"(["a", "a"])", R"("a a a")"), "two parts"},
      {edited(R"("aa": 6)", R"("aa": 5)"), "id 5 twice"},
      {edited(R"("aa": 6)", R"("ab": 6)"), R"("ab" twice)"},
      {edited(R"("aa": 6)", R"("aa": 4000000000)"), "token id"},
      {edited(R"("aa")", "\"\xe4\""), "UTF-8"},
      {splitting_at(R"((a)\1)"), R"(\1)"},
      {splitting_at("(?x) a"), "(?x"},
      {splitting_at("[a"), "ends too soon"},
      {splitting_at(R"(\p{Klingon})"), "Klingon"},
      {splitting_at(std::string(1000, '(')), "nested"},
      {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {"{}", "model"},
  };
  for (const auto& each : cases) {
    EXPECT_TRUE(refuses([&] { load(each.first); }, {"tokenizer.json", each.second})) << each.first;
  }
}

TEST(Tokenizer, AFileCutShortAnywhereIsRefused) {
  const std::string source = edited(R"("aa": 6)", R"("\u0061a": 6)");
  EXPECT_EQ(load(source)->find_token("aa"), kAa);
  for (size_t length = 0; length < source.size(); ++length) {
    EXPECT_TRUE(refuses([&] { load(source.substr(0, length)); }, {"tokenizer.json", "line"}));
  }
}

TEST(Detokenizer, HoldsASplitCharacterUntilItIsWhole) {
  const auto tokenizer = load(kByteFallback);
  Detokenizer detokenizer(*tokenizer, {}, /*skip_special_tokens=*/true);
  EXPECT_EQ(detokenizer.push(kNewline), "\n");
  EXPECT_EQ(detokenizer.push(kE4), "");
  EXPECT_EQ(detokenizer.push(kEnd), "");
  EXPECT_EQ(detokenizer.push(kB8), "");
  EXPECT_EQ(detokenizer.push(kAd), "中");
  EXPECT_EQ(detokenizer.push(kE4), "");
  EXPECT_EQ(detokenizer.push(kA), "\ufffda");
  EXPECT_EQ(detokenizer.push(kE4), "");
  EXPECT_EQ(detokenizer.push(kB8), "");
  EXPECT_EQ(detokenizer.finish(), "\ufffd\ufffd");
}

TEST(Detokenizer, ALeadingSpaceIsKeptOnlyAfterText) {
  const auto tokenizer = load(kByteFallback);
  EXPECT_EQ(Detokenizer(*tokenizer, {}, true).push(kSpaceAb), "ab");
  EXPECT_EQ(Detokenizer(*tokenizer, Tokens{kEnd}, true).push(kSpaceAb), "ab");
  EXPECT_EQ(Detokenizer(*tokenizer, Tokens{kEnd}, false).push(kSpaceAb), " ab");
  EXPECT_EQ(Detokenizer(*tokenizer, Tokens{kSpace}, true).push(kSpaceAb), " ab");
  EXPECT_EQ(Detokenizer(*tokenizer, Tokens{kE4}, true).push(kSpaceAb), " ab");
}

TEST(Detokenizer, ContinuesItsPromptWhereverTheTokensAreSplit) {
  const auto tokenizer = load(kByteFallback);
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    Tokens tokens;
    for (int index = 0; index < 10; ++index) {
      tokens.push_back(static_cast<TokenId>(random_bits(seed, index) % (kEnd + 2)));
    }
    const bool skip_special_tokens = seed % 2 == 0;
    const auto prompt = std::span(tokens).first(seed % 7);
    std::string text = tokenizer->decode(prompt, skip_special_tokens);
    if (text.ends_with("\ufffd")) {  // the split may fall inside a character
      continue;
    }
    Detokenizer detokenizer(*tokenizer, prompt, skip_special_tokens);
    for (const TokenId token : std::span(tokens).subspan(prompt.size())) {
      text += detokenizer.push(token);
      ASSERT_TRUE(is_valid_utf8(text)) << seed;
    }
    ASSERT_EQ(text + detokenizer.finish(), tokenizer->decode(tokens, skip_special_tokens)) << seed;
  }
}

}  // namespace
}  // namespace sapwood
