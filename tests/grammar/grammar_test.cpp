// Compiling constraints, following them, and stop patterns. Each byte is a token.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "grammar/compiler.h"
#include "grammar/matcher.h"
#include "grammar/stop_patterns.h"

namespace sapwood {
namespace {

using enum Constraint::Kind;

constexpr TokenId kSpecial = 256;  // "<s>"
constexpr TokenId kEnd = 258;      // past the tokenizer's own, as is the padding around it
constexpr int kSize = 270;

GrammarVocabulary bytes() {
  GrammarVocabulary vocabulary{.size = kSize, .end_tokens = {kEnd}, .special_tokens = {kSpecial}};
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.tokens.emplace_back(byte == '#' ? 0 : 1, static_cast<char>(byte));
  }
  vocabulary.tokens.emplace_back("<s>");
  return vocabulary;
}

class GrammarTest : public testing::Test {
 protected:
  static bool allows(Matcher& matcher, TokenId token) {
    std::array<uint32_t, 9> mask{};
    return matcher.fill_mask(mask) && (mask[token / 32] >> token % 32 & 1) != 0;
  }

  bool accepts(const Constraint& constraint, std::string_view text) {
    const auto grammar = compiler.compile(constraint);
    if (!grammar) {
      ADD_FAILURE() << grammar.error().message;
      return false;
    }
    Matcher matcher(*grammar, false);
    for (const TokenId token : std::vector<uint8_t>(text.begin(), text.end())) {
      if (!allows(matcher, token)) {
        return false;
      }
      matcher.append({&token, 1});
    }
    return allows(matcher, kEnd);
  }

  GrammarCompiler compiler{bytes};
};

TEST_F(GrammarTest, MasksAllowJustTheTextsOfTheLanguage) {
  struct Case {
    Constraint constraint;
    std::vector<std::string> inside;
    std::vector<std::string> outside;
  };
  const std::string gap(GrammarCompiler::kMaxWhitespace, ' ');
  const std::vector<Case> cases{
      {{kRegex, "(ab|é)+[0-9]"}, {"abé7"}, {"", "ab", "ab77"}},
      {{kEbnf, R"x(root ::= "(" root ")" | "x")x"}, {"x", "((x))"}, {"((x)"}},
      {{kJsonSchema, R"({"type":"object","additionalProperties":true})"},
       {"{}", R"({"a":[1,{"b":null}]})", "{" + gap + "}"},
       {"[]", "{ " + gap + "}"}},
      {{kJsonSchema, R"({"$defs":{"id":{"type":"string","pattern":"^[a-c]+$"}},"type":"object",
          "properties":{"z":{"$ref":"#/$defs/id"},"a":{"type":"integer"}},"required":["z","a"]})"},
       {R"({"z": "abc", "a": 1})"},
       {R"({"a": 1, "z": "abc"})", R"({"z": "x", "a": 1})"}},
      {{kStructuralTag, R"({"type":"structural_tag","format":{"type":"tag","begin":"<f>",
          "content":{"type":"json_schema","json_schema":{"type":"array"}},"end":"</f>"}})"},
       {"<f>[" + gap + "1]</f>"},
       {"<f>[ " + gap + "1]</f>", "[]"}},
  };
  for (const auto& [constraint, inside, outside] : cases) {
    for (const std::string& text : inside) {
      EXPECT_TRUE(accepts(constraint, text)) << text;
    }
    for (const std::string& text : outside) {
      EXPECT_FALSE(accepts(constraint, text)) << text;
    }
  }
}

TEST_F(GrammarTest, TokensThatWouldNotShowAreNotAllowed) {
  const auto anything = *compiler.compile({kRegex, ".*"});
  for (const bool shows_special : {false, true}) {
    Matcher matcher(anything, shows_special);
    EXPECT_EQ(allows(matcher, kSpecial), shows_special);
    for (const TokenId token : {int{'#'}, kEnd - 1, kSize - 1, kSize}) {
      EXPECT_FALSE(allows(matcher, token)) << token;
    }
  }
}

TEST_F(GrammarTest, ADeadEndOrAWrongTokenIsAnError) {
  for (const TokenId token : {int{'a'}, int{'b'}}) {
    Matcher matcher(*compiler.compile({kRegex, "a#"}), false);
    matcher.append({&token, 1});
    std::array<uint32_t, 9> mask{};
    EXPECT_FALSE(matcher.fill_mask(mask));
  }
}

TEST_F(GrammarTest, AKeywordThatWouldBeDroppedIsRefusedByName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"not", R"({"type":"integer","not":{"const":3}})"},
      {"if", R"({"type":"integer","if":{"minimum":3},"then":{"maximum":5}})"},
      {"dependentSchemas", R"({"type":"object","dependentSchemas":{"a":{"required":["b"]}}})"},
      {"dependentRequired", R"({"type":"object","dependentRequired":{"a":["b"]}})"},
      {"uniqueItems", R"({"properties":{"a":{"$ref":"#/$defs/set"}},
                          "$defs":{"set":{"type":"array","items":{},"uniqueItems":true}}})"},
      {"contains", R"({"anyOf":[{"type":"null"},{"items":{},"contains":{"const":1}}]})"},
      {"maxLength", R"({"anyOf":[{"type":"string"},{"type":"null"}],"maxLength":3})"},
      {"minimum", R"({"minimum":3})"},
      {"maximum", R"({"enum":[1,9],"maximum":5})"},
      {"type", R"({"enum":["a",1],"type":"string"})"},
      {"required", R"({"type":"object","required":["a"],"additionalProperties":true})"},
      {"properties", R"({"properties":{"a":{"type":"null"}},"oneOf":[{"required":["a"]}]})"},
  };
  for (const auto& [keyword, schema] : cases) {
    const std::string tag =
        R"({"type":"structural_tag","format":{"type":"json_schema","json_schema":)" + schema + "}}";
    for (const Constraint& constraint : {Constraint{kJsonSchema, schema}, {kStructuralTag, tag}}) {
      const auto grammar = compiler.compile(constraint);
      ASSERT_FALSE(grammar) << schema;
      EXPECT_NE(grammar.error().message.find('"' + keyword + "\" would not"), std::string::npos)
          << grammar.error().message;
    }
  }
}

TEST_F(GrammarTest, AKeywordThatHoldsAnywayIsAccepted) {
  for (const char* schema : {
           R"({"type":["string","null"],"enum":["é",null],"maxLength":1,"format":"any"})",
           R"({"type":"array","items":{},"uniqueItems":false})",
           R"({"type":"string","uniqueItems":true,"if":{},"not":false})",
           R"({"properties":{"not":{"const":{"if":1}},"contains":{"default":{"not":{}}}}})",
           R"({"type":"null","$defs":{"unused":{"not":{}}}})",
           R"({"anyOf":[{"type":"integer","minimum":4},{"type":"null"}],"minimum":3})",
           R"({"type":"object","properties":{"next":{"$ref":"#","description":"d"}}})",
           R"({"type":"object","required":["kind"],"properties":{"kind":{"type":"string"}},
               "oneOf":[{"$ref":"#/$defs/a"}],
               "$defs":{"a":{"properties":{"kind":{"const":"a"}},"required":["kind"]}}})",
       }) {
    const auto grammar = compiler.compile({kJsonSchema, schema});
    EXPECT_TRUE(grammar) << schema << ": " << grammar.error().message;
  }
}

TEST_F(GrammarTest, AMaskAfterDraftsLeavesTheMatcherWhereItWas) {
  Matcher matcher(*compiler.compile({kRegex, "abc"}), false);
  const auto mask_after = [&](const std::vector<TokenId>& drafts) {
    std::array<uint32_t, 9> mask{};
    EXPECT_TRUE(matcher.fill_mask_after(drafts, mask));
    return mask;
  };
  EXPECT_EQ(mask_after({'a', 'b'})['c' / 32], 1U << 'c' % 32);
  EXPECT_EQ(mask_after({'a', 'x'}), (std::array<uint32_t, 9>{}));
  EXPECT_EQ(mask_after({'a', 'b', 'c', kEnd}), (std::array<uint32_t, 9>{}));
  EXPECT_TRUE(allows(matcher, 'a'));
}

TEST_F(GrammarTest, WhatCannotBeEnforcedIsRefusedEveryTimeAndNamesNoSourceFile) {
  const std::vector<Constraint> refused{
      {kRegex, "(a"},
      {kRegex, "a^b"},
      {kRegex, std::string(Constraint::kMaxBytes + 1, 'a')},
      {kRegex, std::string(200'000, '(') + "a" + std::string(200'000, ')')},
      {kEbnf, "root ::= missing"},
      {kJsonSchema, "{"},
      {kJsonSchema, std::string(100'000, '[')},
      {kJsonSchema, R"({"$ref":"other.json"})"},
      {kJsonSchema, R"({"allOf":[{"type":"integer"},{"minimum":3}]})"},
      {kStructuralTag, R"({"type":"structural_tag","format":{"type":"nothing"}})"},
  };
  for (int round = 0; round < 2; ++round) {
    for (const Constraint& constraint : refused) {
      const auto grammar = compiler.compile(constraint);
      ASSERT_FALSE(grammar) << constraint.text.substr(0, 80);
      EXPECT_EQ(grammar.error().message.find(".cc"), std::string::npos);
    }
  }
  EXPECT_TRUE(accepts({kRegex, "a"}, "a"));
}

TEST(GrammarCompiler, ACompilationStopsAtEitherLimitWhereverItIs) {
  const Constraint schema{kJsonSchema, R"({"type":"array","items":{"type":"string"}})"};
  std::vector<GrammarLimits> limits{{.compile_time = std::chrono::milliseconds(0)}};
  for (int64_t limit = 100; limit < 50'000; limit += limit / 8) {
    limits.push_back({.compile_bytes = limit});
  }
  for (const GrammarLimits& limit : limits) {
    const auto grammar = GrammarCompiler(bytes, limit).compile(schema);
    ASSERT_FALSE(grammar);
    EXPECT_NE(grammar.error().message.find("it needs more than"), std::string::npos);
  }
}

TEST(GrammarCompiler, TheCacheDropsWhatWasUsedLongestAgo) {
  GrammarCompiler compiler(bytes, {.cache_bytes = 100'000});
  const auto kept = *compiler.compile({kRegex, "kept"});
  const auto dropped = *compiler.compile({kRegex, "dropped"});
  for (int other = 0; other < 300; ++other) {
    ASSERT_TRUE(compiler.compile({kRegex, format("other {}", other)}));
    ASSERT_EQ(*compiler.compile({kRegex, "kept"}), kept);
  }
  EXPECT_NE(*compiler.compile({kRegex, "dropped"}), dropped);
}

StopPatterns stop_at(const std::vector<std::string>& sources, bool keep_match = false) {
  std::vector<std::shared_ptr<const StopPattern>> patterns(sources.size());
  std::ranges::transform(sources, patterns.begin(),
                         [](const std::string& source) { return *compile_stop_pattern(source); });
  return {patterns, keep_match};
}

TEST(StopPatterns, NoPartOfAMatchLeaksAndAFalseStartIsReleased) {
  struct Case {
    std::vector<std::string> patterns;
    std::string text;
    std::string shown;
    std::optional<std::string> match;
  };
  const std::string filler(5 * StopPatterns::kWindowBytes, 'y');
  const std::vector<Case> cases{
      {{R"(\d{3})"}, "a12b3456", "a12b", R"(\d{3})"},
      {{R"(\d{3})"}, "a12", "a12", std::nullopt},
      {{"bc", "a.c"}, "xabc", "x", "a.c"},
      {{"(?<=ab)c", "x*"}, "c abc", "c ab", "(?<=ab)c"},
      {{"^y", "<[^>]*>"}, "<" + filler + "> <b>", "<" + filler + "> ", "<[^>]*>"},
  };
  for (const auto& [patterns, text, expected, match] : cases) {
    for (const size_t piece : {1, 2, 3, 7}) {
      StopPatterns stops = stop_at(patterns);
      std::string shown;
      for (size_t start = 0; start < text.size(); start += piece) {
        shown += stops.push(text.substr(start, piece));
      }
      EXPECT_EQ(shown + stops.finish(), expected);
      EXPECT_EQ(stops.match(), match);
    }
  }
  EXPECT_EQ(stop_at({"b+"}, /*keep_match=*/true).push("abbc"), "abb");
}

TEST(StopPatterns, EndlessBacktrackingIsGivenUp) {
  StopPatterns stops = stop_at({"(a|aa)+(b|c)"});
  stops.push(std::string(100, 'a'));
  EXPECT_TRUE(stops.gave_up());
  EXPECT_FALSE(compile_stop_pattern("(a"));
}

}  // namespace
}  // namespace sapwood
