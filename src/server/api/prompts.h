// Turns the texts, token ids or messages of a request into prompts. Failures go to `call.fields`.
#pragma once

#include <string_view>
#include <vector>

#include "server/api/routes.h"
#include "server/job.h"

namespace sapwood {

// Whether `value` lists several prompts, rather than being one text or one list of ids.
bool is_batch(const Json& value);

// Fails, blaming the field `name`, if the server has no tokenizer.
bool require_tokenizer(Call& call, std::string_view name);

// The prompts of the field `name`: a text, a list of ids, or a list of either.
std::vector<Prompt> read_prompts(Call& call, std::string_view name);

// The tokens of `messages`, rendered by the chat template.
std::vector<TokenId> encode_chat(Call& call);
Prompt read_chat_prompt(Call& call);

}  // namespace sapwood
