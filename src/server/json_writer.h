// Appends JSON to a string with no tree in between, for replies that are written once per token.
#pragma once

#include <algorithm>
#include <concepts>
#include <span>
#include <string>
#include <string_view>

#include "base/id.h"

namespace sapwood {

// Keeps no state: the last byte of the string tells whether a comma is due. So a writer can go on
// with a list that another has begun.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& begin_object() { return raw("{"); }
  JsonWriter& begin_list() { return raw("["); }
  JsonWriter& end_object() { return append("}"); }
  JsonWriter& end_list() { return append("]"); }

  // `name` must need no escaping; `text_key` takes any text.
  JsonWriter& key(std::string_view name) { return raw("\"").append(name).append("\":"); }
  JsonWriter& text_key(std::string_view text) { return value(text).append(":"); }

  JsonWriter& value(std::nullptr_t) { return raw("null"); }
  JsonWriter& value(const char* text) { return value(std::string_view(text)); }
  JsonWriter& value(std::string_view text);
  JsonWriter& value(std::integral auto number) { return integer(number); }
  JsonWriter& value(float number);  // must be finite
  JsonWriter& value(std::span<const TokenId> tokens);
  JsonWriter& value(std::span<const float> numbers);  // with null for those that are not finite

  JsonWriter& field(std::string_view name, const auto& content) { return key(name).value(content); }

  // For what is JSON already.
  JsonWriter& raw(std::string_view json);
  JsonWriter& raw_list(std::string_view items) { return begin_list().append(items).end_list(); }

 private:
  JsonWriter& integer(int64_t number);
  JsonWriter& append(std::string_view bytes) {
    out_ += bytes;
    return *this;
  }

  std::string& out_;
};

// JSON has no infinity, and clients want a number: as at OpenAI, -9999 stands for "impossible".
inline float finite_logprob(float logprob) {
  return logprob > -9999 ? std::min(logprob, 0.0F) : -9999;
}

// Appends one server-sent event, whose document `write` produces.
void write_event(std::string& out, const std::invocable<JsonWriter&> auto& write) {
  out += "data: ";
  JsonWriter json(out);
  write(json);
  out += "\n\n";
}

inline constexpr std::string_view kDoneEvent = "data: [DONE]\n\n";

}  // namespace sapwood
