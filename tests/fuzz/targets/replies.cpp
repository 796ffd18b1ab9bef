// A model's reply, with tool calls and reasoning in any format. The first four bytes choose the two
// formats, how the reply starts and how it ends.
#include <algorithm>

#include "base/utf8.h"
#include "fuzz/target.h"
#include "text/parsers/literal_reader.h"
#include "text/parsers/reply_parser.h"

namespace sapwood::fuzz {
namespace {

using enum Piece::Kind;

constexpr std::string_view kSchema = R"({"type": "object", "properties": {
  "text": {"type": "string"}, "count": {"type": "integer"}, "color": {"enum": ["red"]},
  "tags": {"anyOf": [{"type": "array"}, {"type": "null"}]}}})";
constexpr std::pair<std::string_view, std::string_view> kArgumentValues[] = {
    {"text", R"("a \"é\u00e9\n")"}, {"count", "-7.5e1"}, {"tags", R"([{"b": null}, true])"}};

Pieces parse(const ReplyRules& rules, std::string_view text, Ending ending, bool by_characters) {
  ReplyParser parser(rules);
  Pieces joined;
  do {
    const size_t bytes = by_characters && !text.empty() ? decode_utf8(text).bytes : text.size();
    for (const Piece& piece :
         parser.push(text.substr(0, bytes), bytes < text.size() ? Ending::kNotYet : ending)) {
      SAPWOOD_CHECK(is_valid_utf8(piece.text));
      piece.kind == kCall || piece.kind == kCallEnd ? joined.push_back(piece)
                                                    : append_piece(joined, piece.kind, piece.text);
    }
    text.remove_prefix(bytes);
  } while (!text.empty());
  return joined;
}

// Streamed equals whole, and each call of a reply that the model has ended has an object in JSON.
bool run(std::string_view input) {
  static const Json kParameters = *Json::parse(kSchema);
  ReplyRules rules{.tools = {{"note", kParameters}, {"ping"}}};
  rules.format.tools = &tool_formats()[take_choice(input, tool_formats().size())];
  rules.format.reasoning = &reasoning_formats()[take_choice(input, reasoning_formats().size())];
  rules.start = static_cast<ReasoningStart>(take_choice(input, 4));
  const size_t choice = take_choice(input, 4);
  const Ending ending = choice % 2 == 0 ? Ending::kStopped : Ending::kCut;
  rules.max_calls = choice < 2 ? rules.max_calls : 1;

  const std::string text = repair_utf8(input);
  const Pieces pieces = parse(rules, text, ending, /*by_characters=*/false);
  SAPWOOD_CHECK(pieces == parse(rules, text, ending, /*by_characters=*/true));
  for (size_t index = 0; index < pieces.size(); ++index) {
    if (pieces[index].kind == kCall && ending == Ending::kStopped) {
      SAPWOOD_CHECK(Json::parse(pieces.at(index + 1).text)->is_object());
    } else if (pieces[index].kind == kArguments) {
      SAPWOOD_CHECK(Json::parse(close_json(pieces[index].text))->is_object());
    }
  }
  return std::ranges::count(pieces, kCallEnd, &Piece::kind) > 0;
}

// A text that the pattern matches.
std::string spell(std::string_view pattern, std::string_view name = "note") {
  std::string text;
  for (size_t index = 0; index < pattern.size(); ++index) {
    if (pattern[index] != '$') {
      text += pattern[index];
    } else if (const char sign = pattern[++index]; sign == 'N' || sign == 'K') {
      text += name;
    } else if (sign == '*' || sign == '#') {
      text += sign == '*' ? "false" : "0";
    }
  }
  return text;
}

std::string write_body(const ToolFormat& tools, CallBody body) {
  Texts items;
  for (const auto& [key, value] : kArgumentValues) {
    items.push_back(body == CallBody::kTags
                        ? format("{}{}{}", spell(tools.tags.open, key), value, tools.tags.close)
                    : body == CallBody::kKeywords ? format("{}={}", key, value)
                                                  : format("\"{}\": {}", key, value));
  }
  std::string list = join(items, body == CallBody::kTags ? "" : ", ");
  switch (body) {
    case CallBody::kJson:
      return "{" + list + "}";
    case CallBody::kTags:
      return list;
    case CallBody::kKeywords:
      return list + ")";
    case CallBody::kObject:
      return "{\"arguments\": {" + list + "}, \"name\": \"note\"}";
  }
  SAPWOOD_UNREACHABLE();
}

// Each form of call, written from its description, after each kind of reasoning in turn.
Texts seeds() {
  Texts seeds;
  for (const ToolFormat& tools : tool_formats()) {
    for (const CallForm& form : tools.forms) {
      const size_t kind = seeds.size() % reasoning_formats().size();
      const ReasoningFormat& reasoning = reasoning_formats()[kind];
      const std::string call = spell(form.head) + write_body(tools, form.body) + spell(form.tail);
      seeds.push_back(format("{:c}{:c}{:c}{:c}{}1 < 2{}{}{}{}{}{}{}",
                             &tools - tool_formats().data(), kind, 0, 0, reasoning.open,
                             reasoning.close, spell(reasoning.next_message), spell(form.open), call,
                             spell(form.separator), call, spell(form.close)));
    }
  }
  return seeds;
}

Texts words() {
  Texts words = split_words(R"(note ping text count color tags name arguments parameters True None
      ' " \ \ud800 \udc00 \u12 \x41 \U0001F99C ( ) [ ] { } , : = 1e999 01 -0 .5 1. NaN Infinity)");
  words.emplace_back(40, '[');
  for (const ToolFormat& tools : tool_formats()) {
    words.insert(words.end(), {spell(tools.tags.open, "text"), spell(tools.tags.close)});
    for (const CallForm& form : tools.forms) {
      words.insert(words.end(), {spell(form.open), spell(form.head), spell(form.tail),
                                 spell(form.separator), spell(form.close)});
    }
  }
  for (const ReasoningFormat& reasoning : reasoning_formats()) {
    words.insert(words.end(), {spell(reasoning.open), spell(reasoning.close),
                               spell(reasoning.interruption), spell(reasoning.answer_open)});
    words.insert(words.end(), reasoning.framing.begin(), reasoning.framing.end());
  }
  return words;
}

}  // namespace

const Target kReplies{"replies", run, seeds, words, 1200};

}  // namespace sapwood::fuzz
