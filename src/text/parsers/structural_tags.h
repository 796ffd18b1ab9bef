// Builds the grammars that hold a reply to a model's own formats. Each function gives a `format` of
// XGrammar's structural tags.
#pragma once

#include <span>

#include "base/json.h"
#include "text/parsers/formats.h"
#include "text/parsers/reasoning_parser.h"
#include "text/parsers/tool.h"

namespace sapwood::structural_tags {

Json json_value(Json schema);
Json regex(std::string_view pattern);
Json ebnf(std::string_view grammar);
Json any_of(Json::Array formats);

// One or more calls and nothing else. Only the arguments of strict tools follow their schemas.
Json calls(const ToolFormat& format, std::span<const Tool> tools, bool is_parallel);
// Any text, with any number of such calls in it. Unless they are parallel, the first ends it.
Json text_with_calls(const ToolFormat& format, std::span<const Tool> tools, bool is_parallel);

// An answer that is no call, with whatever the format puts before one.
Json plain_answer(const ReasoningFormat& format, Json answer);
// Free reasoning, as far as `start` allows it, and then the answer.
Json after_reasoning(const ReasoningFormat& format, ReasoningStart start, Json answer);

}  // namespace sapwood::structural_tags
