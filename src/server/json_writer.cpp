#include "server/json_writer.h"

#include <array>
#include <charconv>
#include <cmath>

#include "base/json.h"

namespace sapwood {
namespace {

using Digits = std::array<char, 24>;

std::string_view print(Digits& digits, auto number) {
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), number).ptr};
}

}  // namespace

JsonWriter& JsonWriter::value(std::span<const float> numbers) {
  begin_list();
  for (const float number : numbers) {
    std::isfinite(number) ? value(number) : value(nullptr);
  }
  return end_list();
}

JsonWriter& JsonWriter::raw(std::string_view json) {
  const char last = out_.empty() ? ' ' : out_.back();
  if (last != '{' && last != '[' && last != ':' && last != ' ') {
    out_ += ',';
  }
  return append(json);
}

JsonWriter& JsonWriter::value(std::string_view text) {
  raw("");
  append_json_string(out_, text);
  return *this;
}

JsonWriter& JsonWriter::integer(int64_t number) {
  Digits digits{};
  return raw(print(digits, number));
}

JsonWriter& JsonWriter::value(float number) {
  Digits digits{};
  const std::string_view text = print(digits, number);
  return raw(text).append(text.find_first_of(".e") == std::string_view::npos ? ".0" : "");
}

JsonWriter& JsonWriter::value(std::span<const TokenId> tokens) {
  begin_list();
  for (const TokenId token : tokens) {
    value(token);
  }
  return end_list();
}

}  // namespace sapwood
