// What the routes share that have the model read some texts and write none. Failures go to
// `call.fields`.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/readout.h"
#include "server/api/routes.h"
#include "server/json_writer.h"

namespace sapwood {

// A text's tokens with no special ones, as the model wants the text.
std::vector<TokenId> encode_bare(Call& call, std::string_view name, const Json& text);

// With its special tokens, which survive --allow-auto-truncate. `second` makes it a pair.
Prompt frame_input(Call& call, std::string_view name, std::span<const TokenId> first,
                   const std::vector<TokenId>* second = nullptr);

// One text or one list of ids.
Prompt read_input(Call& call, std::string_view name, const Json& value);

// The items of the field `name`: itself, unless it lists several.
std::span<const Json> list_inputs(Call& call, std::string_view name);

// Writes the whole reply. Each chunk has a pooled state, or else the logprobs that its prompt asked
// for. It runs after the call has ended.
using ReadingWriter =
    std::function<void(JsonWriter& json, std::span<const Choice>, std::span<const Chunk>)>;

Result<HttpResponse> start_reading(Call& call, std::vector<Prompt> prompts, ReadingWriter write);

// Writes the members `model` and `usage`.
void write_reading_usage(JsonWriter& json, std::string_view model, std::span<const Choice> choices);

void apply_softmax(std::span<float> values, double temperature = 1);

}  // namespace sapwood
