// How each family of models writes its tool calls and its reasoning. The parsers and the grammars
// both work from these descriptions, whose texts are the patterns of pattern.h.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace sapwood {

// Arguments as one tag for each parameter, around a raw value.
struct ParameterTags {
  std::string_view open;  // its $*, if any, is "true" for a string and "false" for JSON
  std::string_view close;
  bool pads_with_newlines = false;
  std::string_view grammar_style;  // XGrammar's name for it
};

enum class CallBody {
  kJson,      // the arguments, as an object
  kTags,      // see ParameterTags
  kKeywords,  // Python's key=literal, up to and with the closing parenthesis
  kObject,    // an object with the name and the arguments in any order, which cannot be streamed
};

// Calls are written as:  open  head body tail  (separator  head body tail)*  close
struct CallForm {
  // The start of open + head that commits a model to a call. Without one, a call is told from
  // prose only by naming one of the request's tools.
  std::string_view trigger;
  std::string_view open;
  std::string_view head;
  CallBody body = CallBody::kJson;
  std::string_view tail;
  std::string_view separator;
  std::string_view close;
  bool is_taught = true;  // false: understood, but no grammar asks for it
};

enum class CallIds {
  kRandom,          // "call_" and 24 hexadecimal digits
  kNineCharacters,  // Mistral's templates refuse any other
  kCounted,         // "functions.NAME:INDEX", counting the calls of the whole conversation
};

struct ToolFormat {
  std::vector<std::string_view> names;  // the first is its own
  std::string_view sign;                // in what a template of this format renders
  std::vector<CallForm> forms;          // the first that matches wins
  ParameterTags tags;
  CallIds ids = CallIds::kRandom;
  bool has_one_text_with_calls = false;  // its template cannot take both reasoning and a remark
};

struct ReasoningFormat {
  std::vector<std::string_view> names;
  std::string_view sign;
  std::string_view open;  // these three are plain text
  std::string_view close;
  std::string_view interruption;  // ends the reasoning too, and belongs to the answer
  bool starts_open = false;       // even if neither the prompt nor the model writes `open`

  // For a reply that is a series of messages, any of which may be reasoning.
  std::string_view next_message = "$(\n$)$(\n$)";  // between `close` and the answer
  std::string_view answer_open;                    // before an answer that is no call
  std::vector<std::string_view> framing;           // dropped from the answer
};

// Both are in the order in which their signs are looked for.
std::span<const ToolFormat> tool_formats();
std::span<const ReasoningFormat> reasoning_formats();

// Both give null for an unknown name.
const ToolFormat* find_tool_format(std::string_view name);
const ReasoningFormat* find_reasoning_format(std::string_view name);

}  // namespace sapwood
