// The methods of Python's list, tuple and dict that change nothing.
#include <algorithm>

#include "text/template/jinja/access.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {
namespace {

Value copy(const Value& self) {
  return self;
}

Value count(const Value& self, const Arguments& arguments) {
  const auto [wanted] = arguments.bind({{"value"}});
  return std::ranges::count_if(self, [&](const Value& item) { return equal(item, wanted); });
}

Value index(const Value& self, const Arguments& arguments) {
  const auto [wanted, start, stop] = arguments.bind({{"value"}, {"start", 0}, {"stop", Value()}});
  const Value window = get_slice(self, start, stop, Value());
  const auto found =
      std::ranges::find_if(window, [&](const Value& item) { return equal(item, wanted); });
  if (found == window.end()) {
    fail("{} is not in the {}", repr(wanted), self.type_name());
  }
  return length(get_slice(self, Value(), start, Value())) + (found - window.begin());
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind({{"key"}, {"default", Value()}});
  const Value* found = self.members().find(key);
  return found != nullptr ? *found : fallback;
}

Value keys(const Value& self) {
  return Value::sequence(Kind::kView, self.members().keys, "dict_keys");
}

Value values(const Value& self) {
  return Value::sequence(Kind::kView, self.members().values, "dict_values");
}

Value items(const Value& self) {
  return Value::sequence(Kind::kView, pairs_of(self), "dict_items");
}

constexpr Builtin kSequenceMethods[] = {
    {"copy", without_arguments<copy>},
    {"count", count},
    {"index", index},
};

constexpr Builtin kDictMethods[] = {
    {"copy", without_arguments<copy>},     {"get", get},
    {"items", without_arguments<items>},   {"keys", without_arguments<keys>},
    {"values", without_arguments<values>},
};

}  // namespace

std::span<const Builtin> sequence_methods() {
  return kSequenceMethods;
}

std::span<const Builtin> dict_methods() {
  return kDictMethods;
}

}  // namespace sapwood::jinja
