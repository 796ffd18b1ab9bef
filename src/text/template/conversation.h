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

}  // namespace sapwood
