// Jinja's tests: what may follow `is`.
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/operators.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {
namespace {

using enum Kind;

template <Kind kKind>
bool has_kind(const Value& self) {
  return self.is(kKind);
}

template <bool kFlag>
bool is_flag(const Value& self) {
  return self.is(kBool) && self.is_true() == kFlag;
}

bool is_defined(const Value& self) {
  return !self.is(kUndefined);
}

bool is_number(const Value& self) {
  return self.is_number();
}

bool is_escaped(const Value& self) {
  return self.is_markup();
}

// These three ask only whether Python's special methods exist, and an undefined value has them all.
bool is_iterable(const Value& self) {
  return self.is_collection() || self.is(kString) || self.is(kUndefined);
}

bool is_sequence(const Value& self) {
  return is_iterable(self) && !self.is(kView) && !self.is(kIterator);
}

bool is_callable(const Value& self) {
  return self.is(kUndefined) || (self.is(kObject) && self.object().is_callable());
}

template <int kRemainder>
bool has_parity(const Value& self) {
  return equal(modulo(self, 2), kRemainder);
}

template <bool kUpper>
Value has_case(const Value& self) {
  return call_method(kUpper ? "isupper" : "islower", to_text(self));
}

template <auto kFind>
bool names_builtin(const Value& self) {
  return self.is(kString) && kFind(self.text()) != nullptr;
}

bool is_divisible(const Value& self, const Value& divisor) {
  return equal(modulo(self, divisor), 0);
}

bool is_same(const Value& self, const Value& other) {
  return self.is_same_as(other);
}

template <auto kRelation>
Value related(const Value& self, const Arguments& arguments) {
  const auto [other] = arguments.bind({{"other"}});
  return kRelation(self, other);
}

constexpr Builtin kPredicates[] = {
    {"defined", without_arguments<is_defined>},
    {"undefined", without_arguments<has_kind<kUndefined>>},
    {"none", without_arguments<has_kind<kNone>>},
    {"boolean", without_arguments<has_kind<kBool>>},
    {"true", without_arguments<is_flag<true>>},
    {"false", without_arguments<is_flag<false>>},
    {"integer", without_arguments<has_kind<kInteger>>},
    {"float", without_arguments<has_kind<kFloat>>},
    {"number", without_arguments<is_number>},
    {"string", without_arguments<has_kind<kString>>},
    {"mapping", without_arguments<has_kind<kDict>>},
    {"iterable", without_arguments<is_iterable>},
    {"sequence", without_arguments<is_sequence>},
    {"callable", without_arguments<is_callable>},
    {"escaped", without_arguments<is_escaped>},
    {"even", without_arguments<has_parity<0>>},
    {"odd", without_arguments<has_parity<1>>},
    {"lower", without_arguments<has_case<false>>},
    {"upper", without_arguments<has_case<true>>},
    {"filter", without_arguments<names_builtin<find_filter>>},
    {"test", without_arguments<names_builtin<find_test>>},
    {"divisibleby", related<is_divisible>},
    {"sameas", related<is_same>},
    {"in", related<is_in>},
    {"==", related<equal>},
    {"eq", related<equal>},
    {"equalto", related<equal>},
    {"!=", related<not_equal>},
    {"ne", related<not_equal>},
    {"<", related<less>},
    {"lt", related<less>},
    {"lessthan", related<less>},
    {"<=", related<less_or_equal>},
    {"le", related<less_or_equal>},
    {">", related<greater>},
    {"gt", related<greater>},
    {"greaterthan", related<greater>},
    {">=", related<greater_or_equal>},
    {"ge", related<greater_or_equal>},
};

}  // namespace

std::span<const Builtin> predicates() {
  return kPredicates;
}

}  // namespace sapwood::jinja
