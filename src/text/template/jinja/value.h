// A Python value as a template sees it. All but objects are immutable, so copies share storage.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace sapwood::jinja {

class Object;
class Value;
struct Members;

using Items = std::vector<Value>;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kView,      // of a dict's keys, values or items
  kIterator,  // what `map` or `select` returns: always true, without a length, and read only once
  kDict,
  kObject,
};

class Value {
 public:
  // Bounds the recursion of whatever walks a value, its destructor included.
  static constexpr int kMaxDepth = 200;

  Value();  // None
  Value(std::same_as<bool> auto flag) : Value(Kind::kBool, flag) {}
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Value(T number) : Value(Kind::kInteger, static_cast<int64_t>(number)) {}
  Value(double number);
  Value(std::string text);
  Value(std::string_view text);
  Value(const char* text);
  Value(Items items);  // a list
  Value(Members members);
  explicit Value(Object& object);
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(Value other) noexcept;
  ~Value();

  // `label` names a special sequence in print, such as "dict_keys" or "range(0, 3)".
  static Value sequence(Kind kind, Items items, std::string label = {});
  static Value tuple(Items items);
  static Value iterator(Items items);
  static Value from_json(const Json& json);
  // `name` was not found, as a variable or else in a value whose type is `owner`.
  static Value undefined(const Value& name, const char* owner = nullptr);
  // Undefined, where `reason` is the whole message of any error that follows.
  static Value missing(std::string reason);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInteger); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool is_indexed() const { return is(Kind::kList) || is(Kind::kTuple) || is(Kind::kRange); }
  bool is_collection() const { return kind_ >= Kind::kList && kind_ <= Kind::kDict; }
  bool is_true() const;
  const char* type_name() const;

  // A string that `safe` or `escape` returned. It escapes the plain strings that are added to it.
  bool is_markup() const { return markup_; }
  Value with_markup(bool markup) const;

  // Asking for the wrong kind is the template's fault, and throws.
  void require_defined() const;
  int64_t integer() const;
  double number() const;
  const std::string& text() const;
  const Items& items() const;  // of a dict: its keys
  const Members& members() const;
  const std::string& label() const;
  Object& object() const;

  // For range-based loops over a temporary, such as the result of `iterate`.
  Items::const_iterator begin() const { return items().begin(); }
  Items::const_iterator end() const { return items().end(); }

  // Takes up to `count` of the items that an iterator has left.
  Items consume(size_t count) const;

  // Python's `is`.
  bool is_same_as(const Value& other) const;

 private:
  struct Text;
  struct Collection;

  Value(Kind kind, int64_t integer);
  Value(Kind kind, Members members, std::string label);

  const Collection& collection() const;
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  Kind kind_ = Kind::kNone;
  bool markup_ = false;
  union Scalar {
    int64_t integer;
    double number;
    Object* object;
    const char* owner;
  } scalar_{};
  std::shared_ptr<const void> shared_;  // a Text or a Collection
};

// The content of a dict, in order of insertion. Lookups scan it.
struct Members {
  const Value* find(const Value& key) const;
  void set(Value key, Value value);

  Items keys;
  Items values;
};

// Python's `==`.
bool equal(const Value& left, const Value& right);

// A collection of what a `for` loop over `value` visits.
Value iterate(const Value& value);

// Python's `len`: of a string, its characters.
int64_t length(const Value& value);

// The (key, value) tuples of a dict.
Items pairs_of(const Value& dict);

}  // namespace sapwood::jinja
