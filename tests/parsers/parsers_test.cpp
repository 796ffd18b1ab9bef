// Replies in every format: what they parse to, and that splitting and cutting change nothing.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/utf8.h"
#include "support/startup.h"
#include "text/parsers/literal_reader.h"
#include "text/parsers/reply_parser.h"

namespace sapwood {
namespace {

using enum Piece::Kind;

// A template in one format. `call` sees `name` and `arguments`, and `$T` stands for the reasoning.
struct Family {
  const char* tool_parser;
  const char* reasoning_parser;
  const char* thought;
  const char* open;
  const char* call;
  const char* separator;
  const char* close;
};

constexpr const char* kThink = "<think>\n$T\n</think>\n\n";
#define EACH_PARAMETER(text) "{% for key, value in arguments.items() %}" text "{% endfor %}"
#define RAW_VALUE "{{ value if value is string else value | tojson }}"
#define JSON_ARGUMENTS "{{ arguments | tojson }}"

constexpr Family kFamilies[] = {
    {"hermes", "kimi", "◁think▷$T◁/think▷", "",
     R"(<tool_call> {"name": "{{ name }}", "arguments": )" JSON_ARGUMENTS "}</tool_call>", "", ""},
    {"qwen", "qwen3", kThink, "",
     "<tool_call>\n{\"name\": \"{{ name }}\", \"arguments\": " JSON_ARGUMENTS "}\n</tool_call>",
     "\n", ""},
    {"qwen3_coder", "qwen3", kThink, "",
     "<tool_call>\n<function={{ name }}>\n" EACH_PARAMETER(
         "<parameter={{ key }}>\n" RAW_VALUE "\n</parameter>\n") "</function>\n</tool_call>",
     "\n", ""},
    {"glm", "glm45", "\n<think>$T</think>\n", "",
     "<tool_call>{{ name }}\n" EACH_PARAMETER("<arg_key>{{ key }}</arg_key>\n<arg_value>" RAW_VALUE
                                              "</arg_value>\n") "</tool_call>",
     "\n", ""},
    {"glm47", "glm45", "<think>$T</think>", "",
     "<tool_call>{{ name }}" EACH_PARAMETER("<arg_key>{{ key }}</arg_key><arg_value>" RAW_VALUE
                                            "</arg_value>") "</tool_call>",
     "", ""},
    {"llama3", "qwen3", kThink, "<|python_tag|>",
     R"({"name": "{{ name }}", "parameters": )" JSON_ARGUMENTS "}", "; ", ""},
    {"llama3", "qwen3", kThink, "", R"({"name": "{{ name }}", "parameters": )" JSON_ARGUMENTS "}",
     "; ", ""},
    {"pythonic", "qwen3", kThink, "[",
     "{{ name }}(" EACH_PARAMETER("{{ key }}={{ ([value] | string)[1:-1] }}, ") ")", ", ", "]"},
    {"mistral", "mistral", "[THINK]$T[/THINK]", "[TOOL_CALLS] [",
     R"({"name": "{{ name }}", "arguments": )" JSON_ARGUMENTS R"(, "id": "call00001"})", ", ", "]"},
    {"mistral", "mistral", "[THINK]$T[/THINK]", "",
     "[TOOL_CALLS]{{ name }}[CALL_ID]call00001[ARGS]" JSON_ARGUMENTS, "", ""},
    {"deepseekv3", "qwen3", kThink, "<｜tool▁calls▁begin｜>",
     "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n" JSON_ARGUMENTS
     "\n```<｜tool▁call▁end｜>",
     "\n", "<｜tool▁calls▁end｜>"},
    {"deepseekv31", "qwen3", kThink, "<｜tool▁calls▁begin｜>",
     "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" JSON_ARGUMENTS "<｜tool▁call▁end｜>", "",
     "<｜tool▁calls▁end｜>"},
    {"deepseekv32", "qwen3", kThink, "\n\n<｜DSML｜function_calls>\n",
     "<｜DSML｜invoke name=\"{{ name }}\">\n" EACH_PARAMETER(
         "<｜DSML｜parameter name=\"{{ key }}\" string=\"{{ value is string | tojson "
         "}}\">" RAW_VALUE "</｜DSML｜parameter>\n") "</｜DSML｜invoke>\n",
     "", "</｜DSML｜function_calls>"},
    {"kimi_k2", "kimi_k2", "<think>$T</think>", "<|tool_calls_section_begin|>",
     "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}"
     "<|tool_call_argument_begin|>" JSON_ARGUMENTS "<|tool_call_end|>",
     "", "<|tool_calls_section_end|>"},
    {"gpt-oss", "gpt-oss", "<|channel|>analysis<|message|>$T<|end|><|start|>assistant", "",
     "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>" JSON_ARGUMENTS
     "<|call|>",
     "<|start|>assistant", ""},
    {"gpt-oss", "gpt-oss", "<|channel|>analysis<|message|>$T<|end|><|start|>assistant", "",
     " to=functions.{{ name }}<|channel|>commentary json<|message|>" JSON_ARGUMENTS "<|call|>",
     "<|start|>assistant", ""},
};

constexpr std::string_view kSchema = R"({"type": "object", "$defs": {"flag": {"type": "boolean"}},
  "properties": {"text": {"type": "string"}, "digits": {"type": "string"}, "count": {"type": "integer"},
    "on": {"$ref": "#/$defs/flag"}, "color": {"enum": ["red", "green"]},
    "tags": {"anyOf": [{"type": "array"}, {"type": "null"}]}, "maybe": {"type": ["string", "null"]}}})";
constexpr std::string_view kNote =
    R"({"text": " a \"b\" 'c' \\ <d> }])\n鹦🦜\n", "digits": "123",
  "count": -7, "on": true, "tags": ["x", {"y": null}, 1.5], "maybe": "never mind", "extra": false})";

std::unique_ptr<ChatTemplate> template_of(const Family& family) {
  std::string thought = family.thought;
  thought.replace(thought.find("$T"), 2, "{{ message.reasoning_content }}");
  // The empty outputs keep Jinja from trimming the whitespace next to its tags.
  const std::string source =
      std::string("{% for message in messages if message.tool_calls %}{{ '' }}") + thought +
      "{{ message.content }}" + family.open +
      "{% for call in message.tool_calls %}{% set name = call.function.name %}"
      "{% set arguments = call.function.arguments %}{% if not loop.first %}{{ '' }}" +
      family.separator + "{{ '' }}{% endif %}{{ '' }}" + family.call + "{% endfor %}" +
      family.close + "{% endfor %}";
  const TemporaryFolder folder;
  return ChatTemplate::load(folder.path(), folder.write("family.jinja", source));
}

// A reply with reasoning, a remark and two calls.
std::string sample_reply(const Family& family) {
  const Result<std::string> reply = template_of(family)->render(*Json::parse(format(
      R"({{"messages": [{{"role": "assistant", "reasoning_content": "1 < 2 é", "content": "On [it] <3",
          "tool_calls": [{{"function": {{"name": "note", "arguments": {}}}}},
                         {{"function": {{"name": "ping", "arguments": {{}}}}}}]}}]}})",
      kNote)));
  return reply ? *reply : reply.error().message;
}

ReplyRules rules_of(std::string_view tool_parser, std::string_view reasoning_parser = "none") {
  return {.format = ReplyFormat::choose(tool_parser, reasoning_parser, nullptr),
          .tools = {{"note", *Json::parse(kSchema)}, {"ping"}}};
}

std::vector<std::string_view> characters_of(std::string_view text) {
  std::vector<std::string_view> characters;
  for (; !text.empty(); text.remove_prefix(characters.back().size())) {
    characters.push_back(text.substr(0, decode_utf8(text).bytes));
  }
  return characters;
}

Pieces parse(const ReplyRules& rules, const std::vector<std::string_view>& parts, Ending ending) {
  ReplyParser parser(rules);
  Pieces joined;
  for (size_t index = 0; index < parts.size(); ++index) {
    for (const Piece& piece :
         parser.push(parts[index], index + 1 < parts.size() ? Ending::kNotYet : ending)) {
      SAPWOOD_CHECK(is_valid_utf8(piece.text));
      if (piece.kind == kCall || piece.kind == kCallEnd) {
        joined.push_back(piece);
      } else {
        append_piece(joined, piece.kind, piece.text);
      }
    }
  }
  return joined;
}

// Reasoning is in (), a call is «name arguments», and one that is not whole lacks its ».
std::string describe(const Pieces& pieces) {
  std::string text;
  for (const auto& [kind, piece] : pieces) {
    text += kind == kReasoning ? format("({})", piece)
            : kind == kCall    ? format("«{} ", piece)
            : kind == kCallEnd ? "»"
                               : piece;
  }
  return text;
}

// Checks that the result is the same whole, by characters and in random parts, and returns it.
Pieces parse_every_way(const ReplyRules& rules, std::string_view text, Ending ending) {
  static std::mt19937 random(1);
  std::vector<std::string_view> characters = characters_of(text);
  std::vector<std::string_view> parts = {text.substr(0, 0)};
  for (const std::string_view character : characters) {
    if (random() % 6 == 0) {
      parts.push_back(character);
    } else {
      parts.back() = {parts.back().data(), parts.back().size() + character.size()};
    }
  }
  characters.emplace_back();
  const Pieces whole = parse(rules, {text}, ending);
  EXPECT_EQ(describe(parse(rules, characters, ending)), describe(whole)) << text;
  EXPECT_EQ(describe(parse(rules, parts, ending)), describe(whole)) << text;
  return whole;
}

void expect_valid_arguments(const Pieces& pieces, std::string_view text) {
  for (size_t index = 0; index < pieces.size(); ++index) {
    if (pieces[index].kind == kCall) {
      const Result<Json> arguments = Json::parse(pieces.at(index + 1).text);
      EXPECT_TRUE(arguments && arguments->is_object()) << text << "\n" << describe(pieces);
    }
  }
}

TEST(Formats, TheTemplateChoosesItsParsers) {
  for (const Family& family : kFamilies) {
    const ReplyFormat format = ReplyFormat::choose("", "auto", template_of(family).get());
    EXPECT_EQ(format.tools, find_tool_format(family.tool_parser)) << family.tool_parser;
    EXPECT_EQ(format.reasoning, find_reasoning_format(family.reasoning_parser))
        << family.tool_parser;
  }
  const ReplyFormat named = ReplyFormat::choose("glm45", "none", template_of(kFamilies[1]).get());
  EXPECT_EQ(named.tools, find_tool_format("glm"));
  EXPECT_EQ(named.reasoning, nullptr);
  EXPECT_TRUE(refuses([] { ReplyFormat::choose("qwan", "", nullptr); },
                      {"--tool-call-parser qwan", "qwen3_coder"}));
}

TEST(Formats, WhatATemplateRendersParsesBack) {
  for (const Family& family : kFamilies) {
    const std::string reply = sample_reply(family);
    Pieces pieces = parse_every_way(rules_of(family.tool_parser, family.reasoning_parser), reply,
                                    Ending::kStopped);
    for (Piece& piece : pieces) {
      const Result<Json> json = Json::parse(piece.text);
      piece.text = piece.kind == kArguments && json ? json->dump() : piece.text;
    }
    EXPECT_EQ(describe(pieces),
              format("(1 < 2 é)On [it] <3«note {}»«ping {{}}»", Json::parse(kNote)->dump()))
        << reply;
  }
}

TEST(Formats, AReplyCutAnywhereKeepsItsTextAndStreamsItsArguments) {
  for (const Family& family : kFamilies) {
    const ReplyRules rules = rules_of(family.tool_parser, family.reasoning_parser);
    const std::string reply = sample_reply(family);
    std::string start;
    for (const std::string_view character : characters_of(reply)) {
      start += character;
      const std::string cut = describe(parse_every_way(rules, start, Ending::kCut));
      expect_valid_arguments(parse_every_way(rules, start, Ending::kStopped), start);
      for (const std::string_view word :
           {"1 < 2", "[it] <", "note", "<d", "12", "-7", "1.5", "nev", "ping"}) {
        EXPECT_EQ(cut.find(word) != std::string::npos, start.find(word) != std::string::npos)
            << start;
      }
      if (start.ends_with("🦜")) {
        EXPECT_TRUE(describe(parse(rules, {start}, Ending::kNotYet)).ends_with("🦜")) << start;
      }
    }
  }
}

TEST(Formats, AMangledReplyParsesAlikeHoweverItIsSplit) {
  std::mt19937 random(2);
  for (const Family& family : kFamilies) {
    ReplyRules rules = rules_of(family.tool_parser, family.reasoning_parser);
    const std::string reply = sample_reply(family);
    const std::vector<std::string_view> characters = characters_of(reply);
    for (int round = 0; round < 300 && !HasFailure(); ++round) {
      // Stretches of the reply, so that markers come whole but out of place.
      std::string text;
      for (size_t place = 0; place < characters.size() && text.size() < 2000; ++place) {
        place = random() % 80 == 0 ? random() % characters.size() : place;
        text += random() % 200 == 0 ? "" : characters[place];
      }
      rules.start = static_cast<ReasoningStart>(random() % 4);
      expect_valid_arguments(parse_every_way(rules, text, Ending::kStopped), text);
      parse_every_way(rules, text, Ending::kCut);
    }
  }
}

TEST(Calls, ReasoningThatBreaksIntoOneEndsIt) {
  for (const Family& family : kFamilies) {
    const ReplyRules rules = rules_of(family.tool_parser, "gpt-oss");
    const std::string reply = sample_reply(family);
    for (const std::string_view word : {"note", "digits", "123", "-7", "null", "1.5", "ping"}) {
      const size_t place = std::min(reply.find(word), reply.size());
      const std::string text = format("{}<|channel|>analysis<|message|>Hm<|end|>{}",
                                      reply.substr(0, place), reply.substr(place));
      const Pieces pieces = parse_every_way(rules, text, Ending::kStopped);
      expect_valid_arguments(pieces, text);
      EXPECT_EQ(std::ranges::count(pieces, kArguments, &Piece::kind),
                std::ranges::count(pieces, kCall, &Piece::kind))
          << describe(pieces);
    }
  }
}

TEST(Calls, HalfASurrogatePairBecomesAReplacementCharacter) {
  const std::string cases[][2] = {
      {R"(\ud83e\udd9c")", "🦜"},      {R"(\ud83e")", "\uFFFD"},
      {R"(\uDD9Ca")", "\uFFFDa"},      {R"(\ud83ea\udd9c")", "\uFFFDa\uFFFD"},
      {R"(\ud83e\n")", "\uFFFD\n"},    {R"(\ud83e\ud83e\udd9c")", "\uFFFD🦜"},
      {R"(\ud83e\q")", "\uFFFD\\q"},   {R"(\ud83e)", "\uFFFD"},
      {R"(\ud83e\udd)", "\uFFFD\\udd"}};
  for (const auto& [written, meant] : cases) {
    const std::string text = R"(<tool_call>{"name": "note", "arguments": {"text": ")" + written;
    const Result<Json> arguments =
        Json::parse(parse_every_way(rules_of("hermes"), text, Ending::kStopped).at(1).text);
    EXPECT_TRUE(arguments && (*arguments)["text"] == Json(meant)) << written;
    EXPECT_TRUE(describe(parse_every_way(rules_of("hermes"), text, Ending::kCut))
                    .ends_with(written.substr(written.size() - 1)));
  }
}

TEST(Calls, OddOnesAreUnderstoodOrLeftAsText) {
  const std::string padding(Match::kMaxBytes, ' ');
  const std::string cases[][3] = {
      {"qwen", R"(<tool_call>{"arguments": {"a": 1}, "name": "note"}</tool_call>)",
       R"(«note {"a":1}»)"},
      {"qwen", R"(<tool_call>{"name": "note", "arguments": "{\"a\": 1}"})", R"(«note {"a":1}»)"},
      {"qwen", R"(A <tool_call>{"name": "other"}</tool_call> B )", "A«other {}» B"},
      {"qwen", R"(<tool_call>{"name": 1}</tool_call> )", R"(<tool_call>{"name": 1}</tool_call> )"},
      {"qwen", "Use <tool_call> tags.\n", "Use <tool_call> tags.\n"},
      {"qwen", "<tool_call>" + padding + "{}", "<tool_call>" + padding + "{}"},
      {"qwen", R"(<tool_call>{"name": "note", "arguments": {"a": oops}})",
       R"(«note {"a": "oops"}}})"},
      {"llama3", R"({"name": "Ada", "parameters": {}})", R"({"name": "Ada", "parameters": {}})"},
      {"llama3", R"({"type": "function", "name": "ping", "arguments": {}})", "«ping {}»"},
      {"pythonic", "[print(1)] [ping()]", "[print(1)]«ping {}»"},
      {"glm47", "<tool_call>note<arg_key>count</arg_key><arg_value>few</arg_value></tool_call>",
       R"(«note {"count": "few"}»)"},
      {"qwen3_coder",
       "<tool_call><function=note><parameter=color> red </parameter>"
       "<parameter=maybe>\nNone\n</parameter><parameter=on>True</parameter><parameter=text></"
       "parameter>",
       R"(«note {"color": "red", "maybe": null, "on": true, "text": ""}»)"},
  };
  for (const auto& [parser, text, expected] : cases) {
    EXPECT_EQ(describe(parse_every_way(rules_of(parser), text, Ending::kStopped)), expected);
  }
  ReplyRules single = rules_of("pythonic");
  single.max_calls = 1;
  EXPECT_EQ(describe(parse(single, {"[ping(), note(a=1)]"}, Ending::kStopped)), "«ping {}»");
}

TEST(Reasoning, IsSplitAccordingToWhereThePromptEnds) {
  using enum ReasoningStart;
  const std::tuple<const char*, ReasoningStart, const char*, const char*> cases[] = {
      {"qwen3", kUndecided, "\n<think>\nA\n</think>\n\nB <think>C", "(A)B <think>C"},
      {"qwen3", kUndecided, " A</think>B", " A</think>B"},
      {"qwen3", kOpened, "A</think>B", "(A)B"},
      {"qwen3", kOpened, "<think>A <tool_call> </thi", "(A <tool_call> </thi)"},
      {"qwen3", kMidway, " A</think>", "( A)"},
      {"qwen3", kClosed, "<think>A</think>", "<think>A</think>"},
      {"glm45", kOpened, "A <tool_call>ping</tool_call>", "(A)«ping {}»"},
      {"gpt-oss", kUndecided,
       "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>analysis"
       "<|message|>B<|end|><|start|>assistant<|channel|>final "
       "<|constrain|>json<|message|><C><|return|>",
       "A(B)<C>"},
  };
  for (const auto& [parser, start, text, expected] : cases) {
    ReplyRules rules = rules_of("glm47", parser);
    rules.start = start;
    EXPECT_EQ(describe(parse_every_way(rules, text, Ending::kStopped)), expected);
  }
}

TEST(Literals, BecomeJson) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"a" : [1e3, -0.5, "\u00e9\/"] })", R"({"a" : [1e3, -0.5, "\u00e9\/"] })"},
      {R"({a: ('it\'s "x"', None, True, .5,),})", R"({"a": ["it's \"x\"", null, true, 0.5]})"},
      {"'\\d\\xe9\\u1\n'", R"("\\d\u00e9\\u1\n")"},
      {"007", "none"},
      {"1e999", "none"},
      {"[1 2]", "none"},
      {"1 2", "none"},
      {std::string(200, '[') + std::string(200, ']'), "none"},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(literal_as_json(text).value_or("none"), expected);
  }
  EXPECT_EQ(close_json(R"({"a": [1, {"b)"), R"({"a": [1, {"b":null}]})");
}

}  // namespace
}  // namespace sapwood
