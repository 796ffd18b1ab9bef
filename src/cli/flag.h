// One declaration for each flag gives its parsing, its help, its line in the reference and its
// entry in /server_info.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace sapwood::cli {

// Ties a flag to a variable, which must outlive it. The variable's first value is the default.
struct Binding {
  std::string placeholder;  // "N", "cpu|cuda"; empty for a switch, which takes no value
  // An error continues the sentence that the flag's name begins: "must be an integer".
  std::function<Status(std::string_view)> assign;
  std::function<Json()> value;  // null if unset; no function for a secret
  // Makes the flag take one or more values: it is called first, and then `assign` for each.
  std::function<void()> clear{};
};

struct Flag {
  std::string_view names;  // with no dashes, separated by spaces; the first is the main one
  Binding binding;
  std::string_view help;
};

struct FlagGroup {
  std::string_view title;
  std::vector<Flag> flags;
};

std::vector<std::string_view> split_words(std::string_view words);

// The current value of every flag but secrets, under its main name in snake_case.
Json flag_values(std::span<const FlagGroup> groups);

namespace bind {

Binding toggle(bool& target);
Binding text(std::string& target, std::string placeholder);
Binding secret(std::string& target);
Binding json_object(Json& target);

Result<int64_t> parse_integer(std::string_view word, int64_t lowest, int64_t highest);
Result<double> parse_number(std::string_view word, double lowest, double highest);

template <class T>
Json to_json(const T& value) {
  return value;
}

template <class T>
Json to_json(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// `Target` is a number, or an optional one.
template <class Target, class Number>
Binding bounded(Target& target, const char* placeholder,
                Result<Number> (*parse)(std::string_view, Number, Number), Number lowest,
                Number highest) {
  const auto assign = [=, &target](std::string_view word) -> Status {
    const Result<Number> number = parse(word, lowest, highest);
    if (!number) {
      return number.error();
    }
    target = *number;
    return Ok{};
  };
  return {placeholder, assign, [&target] { return to_json(target); }};
}

template <class Target>
Binding integer(Target& target, int64_t lowest, int64_t highest = std::numeric_limits<int>::max()) {
  return bounded(target, "N", parse_integer, lowest, highest);
}

template <class Target>
Binding number(Target& target, double lowest, double highest) {
  return bounded(target, "X", parse_number, lowest, highest);
}

// A list with commas between its items.
template <class Number>
Binding numbers(std::vector<Number>& target, const char* placeholder,
                Result<Number> (*parse)(std::string_view, Number, Number),
                std::type_identity_t<Number> lowest, std::type_identity_t<Number> highest) {
  const auto assign = [=, &target](std::string_view list) -> Status {
    target.clear();
    for (size_t start = 0, end = 0; start <= list.size(); start = end + 1) {
      end = std::min(list.find(',', start), list.size());
      const Result<Number> number = parse(list.substr(start, end - start), lowest, highest);
      if (!number) {
        return number.error();
      }
      target.push_back(*number);
    }
    return Ok{};
  };
  return {placeholder, assign,
          [&target] { return target.empty() ? Json() : Json::array_of(target); }};
}

// Each choice is some spellings, separated by spaces, and a number.
using Choices = std::vector<std::pair<std::string_view, int>>;
Binding numbered_choice(const Choices& choices, const std::function<void(int)>& set,
                        const std::function<int()>& get);

template <class Enum>
Binding choice(Enum& target, std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  Choices numbered;
  for (const auto& [spellings, value] : choices) {
    numbered.emplace_back(spellings, static_cast<int>(value));
  }
  return numbered_choice(
      numbered, [&target](int value) { target = static_cast<Enum>(value); },
      [&target] { return static_cast<int>(target); });
}

}  // namespace bind
}  // namespace sapwood::cli
