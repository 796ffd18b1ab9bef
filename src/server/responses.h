// Responses that are complete from the start.
#pragma once

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "server/http/message.h"

namespace sapwood {

HttpResponse text_response(std::string text);
HttpResponse json_response(const Json& document);

// One body serves both kinds of client: OpenAI's nested `error` object and SGLang's flat fields.
HttpResponse error_response(int status, std::string_view message, std::string_view param = {});
HttpResponse error_response(const Error& error);

// Gives a response of `error_response` the shape that Anthropic's clients expect.
void reword_for_anthropic(HttpResponse& response);

}  // namespace sapwood
