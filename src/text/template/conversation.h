// Checks the body of an OpenAI chat completion, and turns it into a template's variables.
#pragma once

#include "base/json.h"
#include "text/template/dialect.h"

namespace sapwood {

struct Conversation {
  Json variables;  // messages, tools, documents, add_generation_prompt and the request's own
  bool continues_final_message = false;
};

// Whether the template is to see tools. Accepts any request, checked or not.
bool offers_tools(const Json& request);

// Messages and tools keep the client's keys in the client's order, less those that are null.
Result<Conversation> read_conversation(const Json& request, const Dialect& dialect);

// Two rewrites for templates that fail on a conversation which the API allows. Each tells whether
// it changed anything.
bool fill_optional_fields(Json& variables);
bool write_arguments_as_text(Json& variables);

}  // namespace sapwood
