#include "text/parsers/reply_format.h"

#include <algorithm>

namespace sapwood {
namespace {

constexpr std::string_view kProbe = R"({
  "messages": [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [
      {"id": "call00001", "type": "function",
       "function": {"name": "probe", "arguments": {"key": "value"}}}]},
    {"role": "tool", "tool_call_id": "call00001", "name": "probe", "content": "Done."}],
  "tools": [{"type": "function", "function": {
    "name": "probe", "description": "Probes.",
    "parameters": {"type": "object", "required": ["key"],
                   "properties": {"key": {"type": "string", "description": "A key."}}}}}]
})";

bool contains(std::string_view text, std::string_view part) {
  return !part.empty() && text.find(part) != std::string_view::npos;
}

// What the template renders for a call, an answer and a first turn, with thinking on and off. Its
// source would not do: templates put their markers together from parts.
std::string sample_renderings(const ChatTemplate& chat_template) {
  Json request = *Json::parse(kProbe);
  const Json question = request["messages"].as_array().front();
  const Json answer = Json::object({{"role", "assistant"}, {"content", "Hello."}});
  std::string renderings;
  for (const Json& messages :
       {request["messages"], Json::array({question, answer, question}), Json::array({question})}) {
    request.set("messages", messages);
    for (const bool thinks : {true, false}) {
      request.set("chat_template_kwargs",
                  Json::object({{"enable_thinking", thinks}, {"thinking", thinks}}));
      const Result<std::string> prompt = chat_template.render(request);
      renderings += prompt ? *prompt : "";
    }
  }
  return renderings;
}

template <class Format>
const Format* choose_among(std::span<const Format> formats, std::string_view flag,
                           std::string_view name, std::string_view renderings) {
  std::vector<std::string> known = {"auto", "none"};
  for (const Format& format : formats) {
    if (is_automatic(name) ? contains(renderings, format.sign)
                           : std::ranges::count(format.names, name) > 0) {
      return &format;
    }
    known.insert(known.end(), format.names.begin(), format.names.end());
  }
  if (!is_automatic(name) && name != "none") {
    throw StartupError("{} {} is not supported; choose one of {}", flag, name, join(known, ", "));
  }
  return nullptr;
}

bool any_contains(std::span<const std::string_view> patterns, std::string_view token) {
  return std::ranges::any_of(patterns, [&](auto pattern) { return contains(pattern, token); });
}

}  // namespace

ReplyFormat ReplyFormat::choose(std::string_view tool_parser, std::string_view reasoning_parser,
                                const ChatTemplate* chat_template) {
  const std::string renderings = chat_template != nullptr ? sample_renderings(*chat_template) : "";
  return {choose_among(tool_formats(), "--tool-call-parser", tool_parser, renderings),
          choose_among(reasoning_formats(), "--reasoning-parser", reasoning_parser, renderings)};
}

bool is_automatic(std::string_view parser_name) {
  return parser_name.empty() || parser_name == "auto";
}

bool is_marker(const ToolFormat& format, std::string_view token) {
  return std::ranges::any_of(format.forms, [&](const CallForm& form) {
    const std::string_view patterns[] = {form.open,        form.head,  form.tail,
                                         form.separator,   form.close, format.tags.open,
                                         format.tags.close};
    return any_contains(patterns, token);
  });
}

bool is_marker(const ReasoningFormat& format, std::string_view token) {
  const std::string_view markers[] = {format.open, format.close, format.interruption};
  return any_contains(markers, token) || any_contains(format.framing, token);
}

}  // namespace sapwood
