#include "text/template/jinja/access.h"

#include <algorithm>
#include <array>

#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {

using enum Kind;

namespace {

bool is_mutating_method(const Value& owner, std::string_view name) {
  static constexpr auto kOfLists = std::to_array<std::string_view>(
      {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
  static constexpr auto kOfDicts =
      std::to_array<std::string_view>({"clear", "pop", "popitem", "setdefault", "update"});
  return (owner.is(kList) && std::ranges::count(kOfLists, name) > 0) ||
         (owner.is(kDict) && std::ranges::count(kOfDicts, name) > 0);
}

std::optional<Value> find_item(const Value& owner, const Value& key) {
  if (owner.is(kDict) && !key.is(kList) && !key.is(kDict)) {
    const Value* found = owner.members().find(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integral() || !(owner.is(kString) || owner.is_indexed())) {
    return std::nullopt;
  }
  const int64_t size = length(owner);
  const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) {
    return std::nullopt;
  }
  if (owner.is(kString)) {
    return Value(substring(owner.text(), index, index + 1)).with_markup(owner.is_markup());
  }
  return owner.items()[index];
}

// Positions that lie within the sliced value.
struct Slice {
  template <class Container>
  Container pick(const Container& source) const {
    Container picked;
    for (int64_t index = start; step > 0 ? index < stop : index > stop; index += step) {
      picked.push_back(source[index]);
    }
    return picked;
  }

  int64_t start;
  int64_t stop;
  int64_t step;
};

Slice resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is(kNone) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) {
    fail("the step of a slice cannot be zero");
  }
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is(kNone)) {
      return fallback;
    }
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  return {.start = resolve(start, stride > 0 ? lowest : highest),
          .stop = resolve(stop, stride > 0 ? highest : lowest),
          .step = stride};
}

}  // namespace

std::optional<Value> find_attribute(const Value& owner, const Value& name) {
  owner.require_defined();
  if (owner.is(kObject)) {
    return owner.object().attribute(name);
  }
  if (const Builtin* method = find_method(owner, name.text())) {
    return make_function([owner, method](const Arguments& arguments) {
      return call_method(*method, owner, arguments);
    });
  }
  if (is_mutating_method(owner, name.text())) {
    return Value::missing(format("access to attribute '{}' of '{}' object is unsafe", name.text(),
                                 owner.type_name()));
  }
  if (owner.is(kTuple) && owner.label() == kGroupLabel &&
      (name.text() == "grouper" || name.text() == "list")) {
    return owner.items()[name.text() == "list" ? 1 : 0];
  }
  return std::nullopt;
}

Value get_attribute(const Value& owner, const Value& name) {
  std::optional<Value> found = find_attribute(owner, name);
  if (!found) {
    found = find_item(owner, name);
  }
  return found ? *std::move(found) : Value::undefined(name, owner.type_name());
}

Value get_item(const Value& owner, const Value& key) {
  owner.require_defined();
  std::optional<Value> found = find_item(owner, key);
  if (!found && key.is(kString)) {
    found = find_attribute(owner, key);
  }
  return found ? *std::move(found) : Value::undefined(to_text(key), owner.type_name());
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is(kString) && !owner.is_indexed()) {
    owner.require_defined();
    fail("'{}' object cannot be sliced", owner.type_name());
  }
  const Slice slice = resolve_slice(length(owner), start, stop, step);
  if (owner.is_indexed()) {
    return Value::sequence(owner.is(kTuple) ? kTuple : kList, slice.pick(owner.items()));
  }
  const Value picked =
      slice.step == 1
          ? Value(substring(owner.text(), slice.start, std::max(slice.start, slice.stop)))
          : Value(encode(slice.pick(decode(owner.text()))));
  return picked.with_markup(owner.is_markup());
}

}  // namespace sapwood::jinja
