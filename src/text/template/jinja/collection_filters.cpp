// The filters that pick from, reorder and fold collections.
#include <algorithm>
#include <numeric>

#include "text/template/jinja/access.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/format_spec.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {
namespace {

using enum Kind;

// What a filter's `attribute` argument reads from each item: a path such as "function.name" or
// "calls.0", an index, or None for the item itself.
class Path {
 public:
  explicit Path(const Value& attribute, Value fallback = {}) : fallback_(std::move(fallback)) {
    if (attribute.is(kString)) {
      for (const Value& part : call_method("split", attribute, {"."})) {
        std::string_view rest = part.text();
        const std::optional<int64_t> index = take_count(rest);
        keys_.push_back(index && rest.empty() ? *index : part);
      }
    } else if (!attribute.is(kNone)) {
      keys_.push_back(attribute);
    }
  }

  Value operator()(Value item) const {
    spend_steps(keys_.size());
    for (const Value& key : keys_) {
      item = get_item(item, key);
      if (item.is(kUndefined) && !fallback_.is(kNone)) {
        item = fallback_;
      }
    }
    return item;
  }

 private:
  Items keys_;
  Value fallback_;
};

Value comparable(const Value& key, const Value& case_sensitive) {
  return key.is(kString) && !case_sensitive.is_true() ? change_case(key.text(), Case::kLower) : key;
}

Items map_items(const Value& items, const std::function<Value(const Value&)>& function) {
  Items mapped;
  for (const Value& item : items) {
    mapped.push_back(function(item));
  }
  return mapped;
}

Items keys_of(const Value& items, const Path& path, const Value& case_sensitive) {
  return map_items(items,
                   [&](const Value& item) { return comparable(path(item), case_sensitive); });
}

// Stable in both directions, as in Python.
Items sorted_by(const Value& items, const Items& keys, bool descending) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t left, size_t right) {
    return descending ? less(keys[right], keys[left]) : less(keys[left], keys[right]);
  });
  Items sorted(order.size());
  std::ranges::transform(order, sorted.begin(), [&](size_t index) { return items.items()[index]; });
  return sorted;
}

Value sort(const Value& self, const Arguments& arguments) {
  const auto [descending, case_sensitive, attribute] =
      arguments.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", Value()}});
  const Value paths =
      attribute.is(kString) ? call_method("split", attribute, {","}) : Value(Items{attribute});
  const Value items = iterate(self);
  const Items keys = map_items(items, [&](const Value& item) {
    return map_items(
        paths, [&](const Value& path) { return comparable(Path(path)(item), case_sensitive); });
  });
  return sorted_by(items, keys, descending.is_true());
}

Value sort_dict(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, by, descending] =
      arguments.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by.text() != "key" && by.text() != "value") {
    fail("dictsort() sorts by 'key' or by 'value'");
  }
  const Value pairs = pairs_of(self);
  const Path path(by.text() == "key" ? 0 : 1);
  return sorted_by(pairs, keys_of(pairs, path, case_sensitive), descending.is_true());
}

Value group_by(const Value& self, const Arguments& arguments) {
  const auto [attribute, fallback, case_sensitive] =
      arguments.bind({{"attribute"}, {"default", Value()}, {"case_sensitive", false}});
  const Path path(attribute, fallback);
  const Value items = iterate(self);
  const Items sorted = sorted_by(items, keys_of(items, path, case_sensitive), false);
  Items groups;
  for (auto first = sorted.begin(); first != sorted.end();) {
    const Value key = comparable(path(*first), case_sensitive);
    const auto last = std::find_if(first + 1, sorted.end(), [&](const Value& item) {
      return !equal(comparable(path(item), case_sensitive), key);
    });
    groups.push_back(
        Value::sequence(kTuple, {path(*first), Items(first, last)}, std::string(kGroupLabel)));
    first = last;
  }
  return groups;
}

Value unique(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.bind({{"case_sensitive", false}, {"attribute", Value()}});
  const Path path(attribute);
  Members seen;
  for (const Value& item : iterate(self)) {
    if (Value key = comparable(path(item), case_sensitive); seen.find(key) == nullptr) {
      seen.set(std::move(key), item);
    }
  }
  return Value::iterator(std::move(seen.values));
}

Value nothing_to_pick() {
  return Value::missing("the sequence is empty");
}

template <auto kBefore>
Value extreme(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.bind({{"case_sensitive", false}, {"attribute", Value()}});
  const Value items = iterate(self);
  const Items keys = keys_of(items, Path(attribute), case_sensitive);
  return keys.empty() ? nothing_to_pick()
                      : items.items()[std::ranges::min_element(keys, kBefore) - keys.begin()];
}

Value sum(const Value& self, const Arguments& arguments) {
  auto [attribute, total] = arguments.bind({{"attribute", Value()}, {"start", 0}});
  const Path path(attribute);
  for (const Value& item : iterate(self)) {
    total = add(total, path(item));
  }
  return total;
}

Value join(const Value& self, const Arguments& arguments) {
  const auto [separator, attribute] = arguments.bind({{"d", ""}, {"attribute", Value()}});
  const Path path(attribute);
  Items texts = map_items(iterate(self), [&](const Value& item) { return to_text(path(item)); });
  return call_method("join", to_text(separator).with_markup(false), {std::move(texts)});
}

Value first(const Value& self) {
  const Value items = self.is(kIterator) ? self.consume(1)
                      : self.is(kString) ? iterate(substring(self.text(), 0, 1))
                                         : iterate(self);
  return items.is_true() ? items.items().front() : nothing_to_pick();
}

Value last(const Value& self) {
  if (length(self) == 0) {
    return nothing_to_pick();
  }
  return self.is(kString) ? get_item(self, -1) : self.items().back();
}

Value to_list(const Value& self) {
  return iterate(self).items();
}

Value reverse(const Value& self) {
  if (self.is(kString)) {
    return get_slice(self, Value(), Value(), -1);
  }
  Items items = iterate(self).items();
  std::ranges::reverse(items);
  return Value::sequence(self.is(kIterator) ? kList : kIterator, std::move(items));
}

Value items_of(const Value& self) {
  return Value::iterator(self.is(kUndefined) ? Items() : pairs_of(self));
}

int64_t positive_count(const Value& count, const Arguments& arguments) {
  if (count.integer() < 1) {
    fail("{}() needs a count of at least 1", arguments.callee);
  }
  return count.integer();
}

// Rows of `size` items.
Value batch(const Value& self, const Arguments& arguments) {
  const auto [count, filler] = arguments.bind({{"linecount"}, {"fill_with", Value()}});
  const int64_t size = positive_count(count, arguments);
  const Value source = Value::iterator(iterate(self).items());
  Items rows;
  for (Value row; (row = source.consume(size)).is_true();) {
    rows.push_back(filler.is(kNone) ? row : add(row, multiply(Items{filler}, size - length(row))));
  }
  return Value::iterator(std::move(rows));
}

// `count` columns, the longer ones first.
Value slice(const Value& self, const Arguments& arguments) {
  const auto [slices, filler] = arguments.bind({{"slices"}, {"fill_with", Value()}});
  const int64_t count = positive_count(slices, arguments);
  const Value source = Value::iterator(iterate(self).items());
  const int64_t total = std::ssize(source.items());
  Items columns;
  for (int64_t index = 0; index < count; ++index) {
    const bool is_long = index < total % count;
    Items column = source.consume(total / count + (is_long ? 1 : 0));
    if (!is_long && !filler.is(kNone)) {
      column.push_back(filler);
    }
    columns.emplace_back(std::move(column));
  }
  return Value::iterator(std::move(columns));
}

// The call that `map` or `select` makes for each item: a name at `position`, then its arguments.
Arguments forwarded(const Arguments& arguments, size_t position) {
  const Items& given = arguments.positional;
  return {.callee = given[position].text(),
          .positional = Items(given.begin() + position + 1, given.end()),
          .keywords = arguments.keywords};
}

Value map(const Value& self, const Arguments& arguments) {
  const Nesting nesting;  // the filter that it applies may be `map` again
  if (!self.is_true()) {
    return Value::iterator({});
  }
  if (arguments.positional.empty()) {
    const auto [attribute, fallback] = arguments.bind({{"attribute"}, {"default", Value()}});
    return Value::iterator(map_items(iterate(self), Path(attribute, fallback)));
  }
  const Arguments inner = forwarded(arguments, 0);
  const Builtin& filter = require_filter(inner.callee);
  return Value::iterator(
      map_items(iterate(self), [&](const Value& item) { return filter.call(item, inner); }));
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& self, const Arguments& arguments) {
  constexpr size_t kTestPosition = kByAttribute ? 1 : 0;
  if (!self.is_true()) {
    return Value::iterator({});
  }
  if (kByAttribute && arguments.positional.empty()) {
    fail("{}() needs the name of an attribute", arguments.callee);
  }
  const Path path(kByAttribute ? arguments.positional[0] : Value());
  const bool has_test = arguments.positional.size() > kTestPosition;
  const Arguments inner = has_test ? forwarded(arguments, kTestPosition) : Arguments();
  const Builtin* test = has_test ? &require_test(inner.callee) : nullptr;
  Items kept;
  for (const Value& item : iterate(self)) {
    if ((has_test ? test->call(path(item), inner) : path(item)).is_true() == kKeep) {
      kept.push_back(item);
    }
  }
  return Value::iterator(std::move(kept));
}

Value attribute_of(const Value& self, const Arguments& arguments) {
  const auto [name] = arguments.bind({{"name"}});
  return find_attribute(self, to_text(name))
      .value_or(Value::undefined(to_text(name), self.type_name()));
}

Value or_default(const Value& self, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.bind({{"default_value", ""}, {"boolean", false}});
  return self.is(kUndefined) || (if_false.is_true() && !self.is_true()) ? fallback : self;
}

constexpr Builtin kFilters[] = {
    {"attr", attribute_of},
    {"batch", batch},
    {"count", without_arguments<length>},
    {"d", or_default},
    {"default", or_default},
    {"dictsort", sort_dict},
    {"first", without_arguments<first>},
    {"groupby", group_by},
    {"items", without_arguments<items_of>},
    {"join", join},
    {"last", without_arguments<last>},
    {"length", without_arguments<length>},
    {"list", without_arguments<to_list>},
    {"map", map},
    {"max", extreme<greater>},
    {"min", extreme<less>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", without_arguments<reverse>},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"slice", slice},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

std::span<const Builtin> collection_filters() {
  return kFilters;
}

}  // namespace sapwood::jinja
