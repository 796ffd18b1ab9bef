// Reaching into values: `a.b`, `a[b]` and `a[b:c:d]`. What is not there is undefined.
#pragma once

#include <optional>

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

// A method, or an attribute of an object; never an item.
std::optional<Value> find_attribute(const Value& owner, const Value& name);

// Each falls back on the other, so `tool.items` is a method even if `tool['items']` is not.
Value get_attribute(const Value& owner, const Value& name);
Value get_item(const Value& owner, const Value& key);

// A bound that is left out is None.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace sapwood::jinja
