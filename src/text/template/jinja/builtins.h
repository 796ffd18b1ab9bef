// The filters, tests, methods and global functions that a template can call. Each kind is a table
// in its own file, so a new one is a function and a row.
#pragma once

#include <span>
#include <string_view>

#include "text/template/jinja/object.h"

namespace sapwood::jinja {

struct Builtin {
  std::string_view name;
  // `self` is what stands before the `|`, the `is` or the dot.
  Value (*call)(const Value& self, const Arguments& arguments);
};

// Each returns null if there is none of that name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(const Value& self, std::string_view name);
const Builtin* find_global(std::string_view name);

// Each fails if there is none.
const Builtin& require_filter(std::string_view name);
const Builtin& require_test(std::string_view name);

// Also carries markup over from `self` to the result.
Value call_method(const Builtin& method, const Value& self, const Arguments& arguments);
Value call_method(std::string_view name, const Value& self, Items positional = {});

// Marks the (grouper, list) tuples that the `groupby` filter returns.
inline constexpr std::string_view kGroupLabel = "group";

std::span<const Builtin> text_filters();
std::span<const Builtin> number_filters();
std::span<const Builtin> collection_filters();
std::span<const Builtin> predicates();  // what Jinja calls tests
std::span<const Builtin> string_methods();
std::span<const Builtin> sequence_methods();
std::span<const Builtin> dict_methods();
std::span<const Builtin> global_functions();

// Makes a row of a function that takes no arguments besides `self`.
template <auto kFunction>
Value without_arguments(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return kFunction(self);
}

}  // namespace sapwood::jinja
