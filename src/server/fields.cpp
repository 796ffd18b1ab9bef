#include "server/fields.h"

#include <algorithm>
#include <cmath>

namespace sapwood {
namespace {

const Json kNull;

bool is_empty(const Json& value) {
  if (value.is_array()) {
    return std::ranges::all_of(value.as_array(), is_empty);
  }
  return value.is_null() || value == Json(false) || value == Json("") || value == Json::object();
}

// Clients in some languages write every number with a point.
std::optional<int64_t> whole_number(const Json& value) {
  if (value.is_integer()) {
    return value.as_integer();
  }
  if (value.is_number() && std::abs(value.as_number()) <= 0x1p53 &&
      value.as_number() == std::floor(value.as_number())) {
    return static_cast<int64_t>(value.as_number());
  }
  return std::nullopt;
}

}  // namespace

Fields Fields::child(std::string_view name) {
  const Json& value = get(name);
  Fields nested(expect(name, value, value.is_object(), "an object") ? value : kNull, *error_);
  nested.prefix_ = sapwood::format("{}{}.", prefix_, name);
  return nested;
}

void Fields::for_each(std::string_view name, const std::function<void(Fields&)>& visit) {
  const Json& list = get(name);
  if (!expect(name, list, list.is_array(), "a list")) {
    return;
  }
  for (size_t index = 0; index < list.as_array().size() && !failed(); ++index) {
    const Json& item = list.as_array()[index];
    const std::string place = sapwood::format("{}[{}]", name, index);
    if (!item.is_object()) {
      fail(place, sapwood::format("must be an object, not {}", item.kind()));
      return;
    }
    Fields nested(item, *error_);
    nested.prefix_ = sapwood::format("{}{}.", prefix_, place);
    visit(nested);
  }
}

Fields Fields::item(size_t index, size_t count) const {
  Fields view(*object_, *error_);
  view.item_index_ = index;
  view.item_count_ = count;
  return view;
}

const Json& Fields::get(std::string_view name) {
  accept(name);
  const Json& value = (*object_)[name];
  if (item_count_ == 0 || !value.is_array()) {
    return value;
  }
  if (value.as_array().size() != item_count_) {
    fail(name, format("must be one value or a list of {}, one for each prompt", item_count_));
    return kNull;
  }
  return value.as_array()[item_index_];
}

std::optional<bool> Fields::flag(std::string_view name) {
  const Json& value = get(name);
  if (!expect(name, value, value.is_bool(), "true or false")) {
    return std::nullopt;
  }
  return value.as_bool();
}

std::optional<int64_t> Fields::integer(std::string_view name, int64_t lowest, int64_t highest) {
  const Json& value = get(name);
  const std::optional<int64_t> number = whole_number(value);
  if (!expect(name, value, number.has_value(), "a 64-bit integer")) {
    return std::nullopt;
  }
  if (*number < lowest || *number > highest) {
    fail(name, highest == kHighest
                   ? format("must be at least {}, not {}", lowest, *number)
                   : format("must be between {} and {}, not {}", lowest, highest, *number));
    return std::nullopt;
  }
  return number;
}

std::optional<double> Fields::number(std::string_view name, double lowest, double highest) {
  const Json& value = get(name);
  if (!expect(name, value, value.is_number(), "a number")) {
    return std::nullopt;
  }
  if (value.as_number() < lowest || value.as_number() > highest) {
    fail(name, format("must be between {} and {}, not {}", lowest, highest, value.as_number()));
    return std::nullopt;
  }
  return value.as_number();
}

std::optional<std::string> Fields::text(std::string_view name, size_t max_bytes) {
  return text_of(name, get(name), max_bytes);
}

std::string Fields::required_text(std::string_view name, size_t max_bytes) {
  if (!has(name)) {
    fail(name, "is required");
  }
  return text(name, max_bytes).value_or("");
}

std::string Fields::one_of(std::string_view name, std::initializer_list<std::string_view> choices) {
  std::string choice = required_text(name);
  if (std::ranges::count(choices, choice) == 0) {
    const std::vector<std::string> names(choices.begin(), choices.end());
    fail(name, sapwood::format("is '{:.64}', but only these are supported: {}", choice,
                               join(names, ", ")));
  }
  return choice;
}

std::optional<std::string> Fields::optional_one_of(
    std::string_view name, std::initializer_list<std::string_view> choices) {
  return has(name) ? std::optional(one_of(name, choices)) : std::nullopt;
}

std::vector<std::string> Fields::texts(std::string_view name, size_t max_count, size_t max_bytes) {
  const Json& value = get(name);
  const std::span<const Json> items = inputs_of(value, value.is_array());
  if (items.size() > max_count) {
    fail(name, format("may list at most {} strings, not {}", max_count, items.size()));
    return {};
  }
  std::vector<std::string> strings;
  for (const Json& item : items) {
    if (std::optional<std::string> string = text_of(name, item, max_bytes)) {
      strings.push_back(std::move(*string));
    }
  }
  return strings;
}

std::vector<TokenId> Fields::tokens(std::string_view name, const Json& list, int vocabulary) {
  if (!expect(name, list, list.is_array(), "a list of token ids")) {
    return {};
  }
  std::vector<TokenId> ids;
  ids.reserve(list.as_array().size());
  for (const Json& item : list.as_array()) {
    const std::optional<int64_t> id = whole_number(item);
    if (!id || *id < 0 || *id >= vocabulary) {
      fail(name, sapwood::format("must hold token ids from 0 to {}, not {}", vocabulary - 1,
                                 id ? std::to_string(*id) : std::string(item.kind())));
      return {};
    }
    ids.push_back(static_cast<TokenId>(*id));
  }
  return ids;
}

void Fields::refuse(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Json& value = get(name);
    if (!is_empty(value) && !(value.is_number() && value.as_number() == 0)) {
      fail(name, "is not supported");
    }
  }
}

void Fields::refuse_unknown() {
  if (!object_->is_object()) {
    return;
  }
  for (const auto& [name, value] : object_->as_object()) {
    if (std::ranges::find(known_, name) == known_.end()) {
      fail(std::string_view(name).substr(0, 100), "is not a known field");
      return;
    }
  }
}

void Fields::fail(std::string_view name, std::string_view problem) {
  const std::string param = prefix_ + std::string(name);
  fail({.message = sapwood::format("{} {}", param, problem), .param = param});
}

void Fields::fail(Error error) {
  if (!failed()) {
    *error_ = std::move(error);
  }
}

bool Fields::expect(std::string_view name, const Json& value, bool matches,
                    std::string_view wanted) {
  if (!matches && !value.is_null()) {
    fail(name, sapwood::format("must be {}, not {}", wanted, value.kind()));
  }
  return matches;
}

std::optional<std::string> Fields::text_of(std::string_view name, const Json& value,
                                           size_t max_bytes) {
  if (!expect(name, value, value.is_string(), "a string")) {
    return std::nullopt;
  }
  if (value.as_string().size() > max_bytes) {
    fail(name, format("may be at most {} bytes long", max_bytes));
    return std::nullopt;
  }
  return value.as_string();
}

}  // namespace sapwood
