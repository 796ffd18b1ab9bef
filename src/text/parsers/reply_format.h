// Chooses the formats of a model's replies, by name or from its chat template.
#pragma once

#include <string_view>

#include "text/parsers/formats.h"
#include "text/template/chat_template.h"

namespace sapwood {

struct ReplyFormat {
  const ToolFormat* tools = nullptr;  // either may be null
  const ReasoningFormat* reasoning = nullptr;

  // A name is that of a format, "none", or to go by the template "auto" or empty. `chat_template`
  // may be null. Throws a StartupError for an unknown name.
  static ReplyFormat choose(std::string_view tool_parser, std::string_view reasoning_parser,
                            const ChatTemplate* chat_template);
};

bool is_automatic(std::string_view parser_name);

// Whether a special token with this text is part of one of the format's markers.
bool is_marker(const ToolFormat& format, std::string_view token);
bool is_marker(const ReasoningFormat& format, std::string_view token);

}  // namespace sapwood
