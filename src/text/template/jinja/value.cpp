#include "text/template/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "text/template/jinja/budget.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/object.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {

using enum Kind;

namespace {

constexpr size_t kHeaderBytes = 64;  // of each shared allocation, roughly
constexpr const char* kOwnReason = "";

bool equal_dicts(const Members& left, const Members& right) {
  for (size_t index = 0; index < left.keys.size(); ++index) {
    const Value* other = right.find(left.keys[index]);
    if (other == nullptr || !equal(left.values[index], *other)) {
      return false;
    }
  }
  return left.keys.size() == right.keys.size();
}

}  // namespace

struct Value::Text {
  explicit Text(std::string text) : charge(kHeaderBytes + text.size()), bytes(std::move(text)) {
    check_text_size(bytes.size());
  }

  MemoryCharge charge;
  std::string bytes;
};

struct Value::Collection {
  Collection(Members content, std::string label)
      : charge(2 * kHeaderBytes + (content.keys.size() + content.values.size()) * sizeof(Value)),
        content(std::move(content)),
        label(std::move(label)) {
    for (const Items* part : {&this->content.keys, &this->content.values}) {
      for (const Value& item : *part) {
        depth = std::max(depth, item.is_collection() ? item.collection().depth + 1 : 1);
      }
    }
    if (depth > kMaxDepth) {
      throw TemplateError(TemplateError::Cause::kLimit,
                          format("a value exceeds the limit of {} levels of nesting", kMaxDepth));
    }
  }

  MemoryCharge charge;
  Members content;  // a sequence has only keys
  std::string label;
  int depth = 1;
  mutable size_t consumed = 0;  // of an iterator, which never leaves the render that made it
};

Value::Value() = default;
Value::Value(Kind kind, int64_t integer) : kind_(kind), scalar_{.integer = integer} {}
Value::Value(double number) : kind_(kFloat), scalar_{.number = number} {}
Value::Value(std::string text) : kind_(kString), shared_(std::make_shared<Text>(std::move(text))) {}
Value::Value(std::string_view text) : Value(std::string(text)) {}
Value::Value(const char* text) : Value(std::string(text)) {}
Value::Value(Items items) : Value(kList, {.keys = std::move(items)}, {}) {}
Value::Value(Members members) : Value(kDict, std::move(members), {}) {}
Value::Value(Object& object) : kind_(kObject), scalar_{.object = &object} {}
Value::Value(Kind kind, Members members, std::string label)
    : kind_(kind), shared_(std::make_shared<Collection>(std::move(members), std::move(label))) {}
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

// `other` is a copy, so it may have come from inside this value.
Value& Value::operator=(Value other) noexcept {
  kind_ = other.kind_;
  markup_ = other.markup_;
  scalar_ = other.scalar_;
  shared_.swap(other.shared_);
  return *this;
}

Value Value::sequence(Kind kind, Items items, std::string label) {
  return {kind, {.keys = std::move(items)}, std::move(label)};
}

Value Value::tuple(Items items) {
  return sequence(kTuple, std::move(items));
}

Value Value::iterator(Items items) {
  return sequence(kIterator, std::move(items));
}

Value Value::from_json(const Json& json) {
  if (json.is_string()) {
    return json.as_string();
  }
  Members content;
  if (json.is_array()) {
    for (const Json& item : json.as_array()) {
      content.keys.push_back(from_json(item));
    }
    return std::move(content.keys);
  }
  if (json.is_object()) {
    for (const auto& [key, value] : json.as_object()) {
      content.keys.emplace_back(key);
      content.values.push_back(from_json(value));
    }
    return content;
  }
  if (json.is_number()) {
    return json.is_integer() ? Value(json.as_integer()) : Value(json.as_number());
  }
  return json.is_bool() ? Value(json.as_bool()) : Value();
}

Value Value::undefined(const Value& name, const char* owner) {
  SAPWOOD_CHECK(name.is(kString));
  Value result = name.with_markup(false);
  result.kind_ = kUndefined;
  result.scalar_.owner = owner;
  return result;
}

Value Value::missing(std::string reason) {
  return undefined(std::move(reason), kOwnReason);
}

bool Value::is_true() const {
  if (is_number()) {
    return number() != 0;
  }
  if (is(kIterator) || is(kObject)) {
    return true;
  }
  return is(kString) ? !text().empty() : is_collection() && !items().empty();
}

const char* Value::type_name() const {
  static constexpr std::array kNames{"Undefined", "NoneType",  "bool",      "int",
                                     "float",     "str",       "list",      "tuple",
                                     "range",     "dict view", "generator", "dict"};
  return is(kObject) ? object().type_name() : kNames[static_cast<size_t>(kind_)];
}

Value Value::with_markup(bool markup) const {
  Value result = *this;
  result.markup_ = markup && is(kString);
  return result;
}

void Value::require_defined() const {
  if (!is(kUndefined)) {
    return;
  }
  const std::string& name = static_cast<const Text*>(shared_.get())->bytes;
  if (scalar_.owner == nullptr) {
    fail("'{}' is undefined", name);
  }
  if (*scalar_.owner == '\0') {
    fail("{}", name);
  }
  fail("'{} object' has no attribute '{}'", scalar_.owner, name);
}

void Value::fail_expecting(std::string_view wanted) const {
  require_defined();
  fail("expected {}, not '{}'", wanted, type_name());
}

int64_t Value::integer() const {
  if (!is_integral()) {
    fail_expecting("an integer");
  }
  return scalar_.integer;
}

double Value::number() const {
  if (!is_number()) {
    fail_expecting("a number");
  }
  return is(kFloat) ? scalar_.number : static_cast<double>(scalar_.integer);
}

const std::string& Value::text() const {
  if (!is(kString)) {
    fail_expecting("a string");
  }
  return static_cast<const Text*>(shared_.get())->bytes;
}

const Value::Collection& Value::collection() const {
  if (!is_collection()) {
    fail_expecting("a collection");
  }
  return *static_cast<const Collection*>(shared_.get());
}

const Items& Value::items() const {
  return collection().content.keys;
}

const Members& Value::members() const {
  if (!is(kDict)) {
    fail_expecting("a mapping");
  }
  return collection().content;
}

const std::string& Value::label() const {
  return collection().label;
}

Object& Value::object() const {
  if (!is(kObject)) {
    fail_expecting("a macro or function");
  }
  return *scalar_.object;
}

Items Value::consume(size_t count) const {
  size_t& consumed = collection().consumed;
  const auto first = begin() + consumed;
  consumed += std::min(count, items().size() - consumed);
  return {first, begin() + consumed};
}

bool Value::is_same_as(const Value& other) const {
  return kind_ == other.kind_ && shared_ == other.shared_ &&
         std::bit_cast<int64_t>(scalar_) == std::bit_cast<int64_t>(other.scalar_);
}

const Value* Members::find(const Value& key) const {
  if (key.is(kList) || key.is(kDict)) {
    fail("unhashable type: '{}'", key.type_name());
  }
  const auto matches = [&](const Value& candidate) {
    // Most keys differ in length, and passing those is too cheap to count singly.
    const bool differs =
        key.is(kString) && candidate.is(kString) && key.text().size() != candidate.text().size();
    return !differs && equal(candidate, key);
  };
  const size_t index = std::ranges::find_if(keys, matches) - keys.begin();
  spend_steps(index / 8);
  return index < keys.size() ? &values[index] : nullptr;
}

void Members::set(Value key, Value value) {
  if (const Value* found = find(key)) {
    values[found - values.data()] = std::move(value);
  } else {
    keys.push_back(std::move(key));
    values.push_back(std::move(value));
  }
}

bool equal(const Value& left, const Value& right) {
  spend_steps(1);
  if (left.is_integral() && right.is_integral()) {
    return left.integer() == right.integer();
  }
  if (left.is_number() && right.is_number()) {
    return left.number() == right.number();
  }
  if (left.kind() != right.kind()) {
    return false;
  }
  switch (left.kind()) {
    case kString:
      spend_bytes(std::min(left.text().size(), right.text().size()));
      return left.text() == right.text();
    case kDict:
      return left.is_same_as(right) || equal_dicts(left.members(), right.members());
    case kIterator:
    case kObject:
      return left.is_same_as(right);
    default:
      return !left.is_collection() || std::ranges::equal(left.items(), right.items(), equal);
  }
}

Value iterate(const Value& value) {
  if (value.is(kIterator)) {
    return value.consume(value.items().size());
  }
  if (value.is_collection()) {
    spend_steps(value.items().size());
    return value;
  }
  Items characters;
  if (value.is(kString)) {
    for (std::string_view rest = value.text(); !rest.empty();) {
      characters.emplace_back(take_character(rest));
    }
  } else if (!value.is(kUndefined)) {
    fail("'{}' object is not iterable", value.type_name());
  }
  return characters;
}

int64_t length(const Value& value) {
  if (value.is(kString)) {
    return count_characters(value.text());
  }
  if (value.is_collection() && !value.is(kIterator)) {
    return std::ssize(value.items());
  }
  if (!value.is(kUndefined)) {
    fail("object of type '{}' has no length", value.type_name());
  }
  return 0;
}

Items pairs_of(const Value& dict) {
  const auto& [keys, values] = dict.members();
  Items pairs;
  for (size_t index = 0; index < keys.size(); ++index) {
    pairs.push_back(Value::tuple({keys[index], values[index]}));
  }
  return pairs;
}

}  // namespace sapwood::jinja
