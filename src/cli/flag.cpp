#include "cli/flag.h"

#include <algorithm>
#include <charconv>

namespace sapwood::cli {

std::vector<std::string_view> split_words(std::string_view words) {
  std::vector<std::string_view> parts;
  while (!words.empty()) {
    parts.push_back(words.substr(0, words.find(' ')));
    words.remove_prefix(std::min(parts.back().size() + 1, words.size()));
  }
  return parts;
}

Json flag_values(std::span<const FlagGroup> groups) {
  Json values = Json::object();
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) {
      if (flag.binding.value) {
        std::string key(split_words(flag.names).front());
        std::ranges::replace(key, '-', '_');
        values.set(key, flag.binding.value());
      }
    }
  }
  return values;
}

namespace bind {
namespace {

template <class Number>
Result<Number> parse_within(std::string_view word, const char* kind, Number lowest,
                            Number highest) {
  Number number{};
  const auto [stop, failure] = std::from_chars(word.data(), word.data() + word.size(), number);
  const bool is_whole = failure == std::errc() && stop == word.data() + word.size();
  if (!is_whole || !(number >= lowest && number <= highest)) {
    return invalid("must be {} from {} to {}, not '{}'", kind, lowest, highest, word);
  }
  return number;
}

}  // namespace

Result<int64_t> parse_integer(std::string_view word, int64_t lowest, int64_t highest) {
  return parse_within(word, "an integer", lowest, highest);
}

Result<double> parse_number(std::string_view word, double lowest, double highest) {
  return parse_within(word, "a number", lowest, highest);
}

Binding toggle(bool& target) {
  const auto assign = [&target](std::string_view) -> Status {
    target = true;
    return Ok{};
  };
  return {"", assign, [&target] { return Json(target); }};
}

Binding text(std::string& target, std::string placeholder) {
  const auto assign = [&target](std::string_view word) -> Status {
    target = word;
    return Ok{};
  };
  return {std::move(placeholder), assign,
          [&target] { return target.empty() ? Json() : Json(target); }};
}

Binding secret(std::string& target) {
  // An empty key is most often an unset variable in a script, and would leave the server open.
  const auto assign = [&target](std::string_view word) -> Status {
    if (word.empty()) {
      return invalid("must not be empty");
    }
    target = word;
    return Ok{};
  };
  return {"KEY", assign};
}

Binding json_object(Json& target) {
  const auto assign = [&target](std::string_view word) -> Status {
    Result<Json> parsed = Json::parse(word);
    if (!parsed) {
      return invalid("must be a JSON object: {}", parsed.error().message);
    }
    if (!parsed->is_object()) {
      return invalid("must be a JSON object, not {}", parsed->kind());
    }
    target = *std::move(parsed);
    return Ok{};
  };
  return {"JSON", assign, [&target] { return target; }};
}

Binding numbered_choice(const Choices& choices, const std::function<void(int)>& set,
                        const std::function<int()>& get) {
  std::vector<std::string> names;
  for (const auto& [spellings, number] : choices) {
    names.emplace_back(split_words(spellings).front());
  }
  const auto assign = [=](std::string_view word) -> Status {
    for (const auto& [spellings, number] : choices) {
      if (std::ranges::count(split_words(spellings), word) > 0) {
        set(number);
        return Ok{};
      }
    }
    return invalid("must be one of {}, not '{}'", join(names, ", "), word);
  };
  const auto value = [=] {
    const auto found = std::ranges::find(choices, get(), &Choices::value_type::second);
    return Json(names.at(found - choices.begin()));
  };
  return {join(names, "|"), assign, value};
}

}  // namespace bind
}  // namespace sapwood::cli
