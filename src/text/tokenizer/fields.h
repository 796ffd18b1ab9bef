// Typed access to the components of tokenizer.json. A wrong kind throws a StartupError by name.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace sapwood::tokenization {

// A null or absent field takes the fallback, and is an error if there is none.
std::string string_field(const Json& object, std::string_view key,
                         std::optional<std::string_view> fallback = {});
bool bool_field(const Json& object, std::string_view key, bool fallback);
int count_field(const Json& object, std::string_view key);
const Json::Array& list_field(const Json& object, std::string_view key);  // absent means empty

// The steps of a component, in order: nested "Sequence"s list theirs under `list_key`, and null
// has none.
std::vector<const Json*> steps_of(const Json& component, std::string_view list_key);

}  // namespace sapwood::tokenization
