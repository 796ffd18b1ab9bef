// A JSON value whose objects keep their order. The parser is nlohmann's; this small type keeps its
// heavy header in one translation unit.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"

namespace sapwood {

class Json {
 public:
  using Array = std::vector<Json>;
  using Member = std::pair<std::string, Json>;
  using Object = std::vector<Member>;

  static constexpr int kMaxDepth = 128;

  // A repeated key keeps its first place and its last value, and an integer beyond 64 signed bits
  // becomes a double.
  static Result<Json> parse(std::string_view text);

  static Json object(std::initializer_list<Member> members = {});
  static Json array(std::initializer_list<Json> items = {});
  template <class Range>
  static Json array_of(const Range& items) {
    return Array(items.begin(), items.end());
  }

  Json();
  Json(std::nullptr_t);
  Json(std::same_as<bool> auto value) : Json(Value(value)) {}
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Json(T value) : Json(Value(static_cast<int64_t>(value))) {}
  Json(double value);
  Json(const char* value);
  Json(std::string_view value);
  Json(std::string value);
  Json(Array items);
  Json(Object members);
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  bool is_null() const { return std::holds_alternative<std::nullptr_t>(value_); }
  bool is_bool() const { return std::holds_alternative<bool>(value_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(value_); }
  bool is_number() const { return is_integer() || std::holds_alternative<double>(value_); }
  bool is_string() const { return std::holds_alternative<std::string>(value_); }
  bool is_array() const { return std::holds_alternative<Array>(value_); }
  bool is_object() const { return std::holds_alternative<Object>(value_); }
  // For messages: "null", "a boolean", "an integer", "a number", "a string", "a list", "an object".
  std::string_view kind() const;

  // Asking for the wrong kind is a broken invariant: test first.
  bool as_bool() const;
  int64_t as_integer() const;
  double as_number() const;
  const std::string& as_string() const;
  const Array& as_array() const;
  Array& as_array();
  const Object& as_object() const;
  Object& as_object();

  // Lookups scan the members. Both accept any value: what is not an object has no members.
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;  // null if absent

  void set(std::string_view key, Json value);
  void erase(std::string_view key);
  void push_back(Json item);

  // Compact and strict: bad UTF-8 becomes U+FFFD, and a number that is not finite becomes null.
  std::string dump() const;
  void dump_to(std::string& out) const;

  bool operator==(const Json& other) const;

 private:
  using Value = std::variant<std::nullptr_t, bool, int64_t, double, std::string, Array, Object>;

  explicit Json(Value value);

  Value value_;
};

// Appends `text` as a JSON string, quotes included.
void append_json_string(std::string& out, std::string_view text);

}  // namespace sapwood
