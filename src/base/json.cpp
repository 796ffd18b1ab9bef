#include "base/json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/utf8.h"

namespace sapwood {
namespace {

template <class T>
auto& held(auto& value) {
  auto* alternative = std::get_if<T>(&value);
  SAPWOOD_CHECK(alternative != nullptr);
  return *alternative;
}

void append_number(std::string& out, auto number) {
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  out.append(digits.begin(), end);
}

void append_double(std::string& out, double number) {
  if (!std::isfinite(number)) {
    out += "null";
    return;
  }
  const size_t start = out.size();
  append_number(out, number);
  if (out.find_first_of(".e", start) == std::string::npos) {
    out += ".0";
  }
}

void append_escaped(std::string& out, char byte) {
  constexpr std::string_view kSpecial = "\"\\\b\f\n\r\t";
  constexpr std::string_view kEscapes = "\"\\bfnrt";
  if (const size_t index = kSpecial.find(byte); index != std::string_view::npos) {
    out += '\\';
    out += kEscapes[index];
  } else {
    out += format("\\u{:04x}", static_cast<int>(byte));
  }
}

}  // namespace

Json::Json() = default;
Json::Json(std::nullptr_t) {}
Json::Json(double value) : value_(value) {}
Json::Json(const char* value) : value_(std::string(value)) {}
Json::Json(std::string_view value) : value_(std::string(value)) {}
Json::Json(std::string value) : value_(std::move(value)) {}
Json::Json(Array items) : value_(std::move(items)) {}
Json::Json(Object members) : value_(std::move(members)) {}
Json::Json(Value value) : value_(std::move(value)) {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json::~Json() = default;

// `other` may live inside this value, so it is taken out before the old value dies.
Json& Json::operator=(Json&& other) noexcept {
  Value taken = std::move(other.value_);
  value_ = std::move(taken);
  return *this;
}

Json& Json::operator=(const Json& other) {
  *this = Json(other);
  return *this;
}

Json Json::object(std::initializer_list<Member> members) {
  return Object(members);
}

Json Json::array(std::initializer_list<Json> items) {
  return Array(items);
}

std::string_view Json::kind() const {
  constexpr std::array kKinds{"null",     "a boolean", "an integer", "a number",
                              "a string", "a list",    "an object"};
  return kKinds[value_.index()];
}

bool Json::as_bool() const {
  return held<bool>(value_);
}

int64_t Json::as_integer() const {
  return held<int64_t>(value_);
}

double Json::as_number() const {
  return is_integer() ? static_cast<double>(as_integer()) : held<double>(value_);
}

const std::string& Json::as_string() const {
  return held<std::string>(value_);
}

const Json::Array& Json::as_array() const {
  return held<Array>(value_);
}

Json::Array& Json::as_array() {
  return held<Array>(value_);
}

const Json::Object& Json::as_object() const {
  return held<Object>(value_);
}

Json::Object& Json::as_object() {
  return held<Object>(value_);
}

const Json* Json::find(std::string_view key) const {
  if (!is_object()) {
    return nullptr;
  }
  const auto member = std::ranges::find(as_object(), key, &Member::first);
  return member == as_object().end() ? nullptr : &member->second;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const Json* value = find(key);
  return value != nullptr ? *value : null;
}

void Json::set(std::string_view key, Json value) {
  const auto member = std::ranges::find(as_object(), key, &Member::first);
  if (member == as_object().end()) {
    as_object().emplace_back(key, std::move(value));
  } else {
    member->second = std::move(value);
  }
}

void Json::erase(std::string_view key) {
  std::erase_if(as_object(), [&](const Member& member) { return member.first == key; });
}

void Json::push_back(Json item) {
  as_array().push_back(std::move(item));
}

bool Json::operator==(const Json& other) const {
  return value_ == other.value_;
}

std::string Json::dump() const {
  std::string out;
  dump_to(out);
  return out;
}

void Json::dump_to(std::string& out) const {
  if (is_null()) {
    out += "null";
  } else if (is_bool()) {
    out += as_bool() ? "true" : "false";
  } else if (is_integer()) {
    append_number(out, as_integer());
  } else if (is_number()) {
    append_double(out, as_number());
  } else if (is_string()) {
    append_json_string(out, as_string());
  } else if (is_array()) {
    out += '[';
    for (const Json& item : as_array()) {
      out += &item == as_array().data() ? "" : ",";
      item.dump_to(out);
    }
    out += ']';
  } else {
    out += '{';
    for (const Member& member : as_object()) {
      out += &member == as_object().data() ? "" : ",";
      append_json_string(out, member.first);
      out += ':';
      member.second.dump_to(out);
    }
    out += '}';
  }
}

void append_json_string(std::string& out, std::string_view text) {
  out += '"';
  while (!text.empty()) {
    const auto byte = static_cast<unsigned char>(text[0]);
    int consumed = 1;
    if (byte >= 0x80) {
      const Utf8Character character = decode_utf8(text);
      append_utf8(out, character.code);
      consumed = character.bytes;
    } else if (byte < 0x20 || byte == '"' || byte == '\\') {
      append_escaped(out, text[0]);
    } else {
      out += text[0];
    }
    text.remove_prefix(consumed);
  }
  out += '"';
}

}  // namespace sapwood
