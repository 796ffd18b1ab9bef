#include "text/template/jinja/builtins.h"

#include <algorithm>

#include "text/template/jinja/error.h"

namespace sapwood::jinja {
namespace {

const Builtin* find_in(std::span<const Builtin> table, std::string_view name) {
  const auto row = std::ranges::find(table, name, &Builtin::name);
  return row != table.end() ? &*row : nullptr;
}

const Builtin& require(const Builtin* builtin, std::string_view kind, std::string_view name) {
  if (builtin == nullptr) {
    fail("the {} '{}' is not supported", kind, name);
  }
  return *builtin;
}

}  // namespace

const Builtin* find_filter(std::string_view name) {
  for (const auto table : {text_filters(), number_filters(), collection_filters()}) {
    if (const Builtin* filter = find_in(table, name)) {
      return filter;
    }
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) {
  return find_in(predicates(), name);
}

const Builtin* find_method(const Value& self, std::string_view name) {
  if (self.is(Kind::kString)) {
    return find_in(string_methods(), name);
  }
  if (self.is(Kind::kDict)) {
    return find_in(dict_methods(), name);
  }
  return self.is_indexed() ? find_in(sequence_methods(), name) : nullptr;
}

const Builtin* find_global(std::string_view name) {
  return find_in(global_functions(), name);
}

const Builtin& require_filter(std::string_view name) {
  return require(find_filter(name), "filter", name);
}

const Builtin& require_test(std::string_view name) {
  return require(find_test(name), "test", name);
}

Value call_method(const Builtin& method, const Value& self, const Arguments& arguments) {
  Value result = method.call(self, arguments);
  if (!self.is_markup()) {
    return result;
  }
  if (!result.is_collection()) {
    return result.with_markup(true);
  }
  Items pieces;
  for (const Value& piece : result) {
    pieces.push_back(piece.with_markup(true));
  }
  return Value::sequence(result.kind(), std::move(pieces));
}

Value call_method(std::string_view name, const Value& self, Items positional) {
  return call_method(require(find_method(self, name), "method", name), self,
                     {.callee = name, .positional = std::move(positional)});
}

}  // namespace sapwood::jinja
