#include "text/template/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>

#include "text/template/jinja/budget.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/formatting.h"
#include "text/template/jinja/printing.h"
#include "text/template/jinja/unicode.h"

namespace sapwood::jinja {

using enum Kind;

namespace {

__extension__ using Wide = __int128;

int64_t narrow(Wide number) {
  if (number < INT64_MIN || number > INT64_MAX) {
    fail("integers beyond 64 bits are not supported");
  }
  return static_cast<int64_t>(number);
}

// Requires two numbers, and tells whether both are integers.
bool integer_operands(std::string_view symbol, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    left.require_defined();
    right.require_defined();
    fail("{} is not supported between '{}' and '{}'", symbol, left.type_name(), right.type_name());
  }
  return left.is_integral() && right.is_integral();
}

bool is_list_or_tuple(const Value& value) {
  return value.is(kList) || value.is(kTuple);
}

Value join_texts(const Value& left, const Value& right) {
  const size_t bytes = left.text().size() + right.text().size();
  check_text_size(bytes);
  std::string joined;
  joined.reserve(bytes);
  joined.append(left.text()).append(right.text());
  return joined;
}

Value repeat(const Value& value, int64_t count) {
  if (value.is(kString)) {
    return Value(repeat_text(value.text(), count)).with_markup(value.is_markup());
  }
  const Wide total = Wide{std::max<int64_t>(count, 0)} * value.items().size();
  check_memory(std::min<Wide>(total * sizeof(Value), INT64_MAX));
  Items items;
  items.reserve(total);
  while (items.size() < total) {
    items.insert(items.end(), value.begin(), value.end());
  }
  return Value::sequence(value.kind(), std::move(items));
}

struct Division {
  Value quotient;
  Value remainder;  // has the sign of the divisor
};

Division divide_down(std::string_view symbol, const Value& left, const Value& right) {
  const bool integers = integer_operands(symbol, left, right);
  const double divisor = right.number();
  if (divisor == 0) {
    fail("division by zero");
  }
  if (integers) {
    const Wide remainder = Wide{left.integer()} % right.integer();
    const int borrow = remainder != 0 && (remainder < 0) != (divisor < 0) ? 1 : 0;
    return {narrow(Wide{left.integer()} / right.integer() - borrow),
            narrow(remainder + borrow * right.integer())};
  }
  const double remainder = std::fmod(left.number(), divisor);
  const int borrow = remainder != 0 && (remainder < 0) != (divisor < 0) ? 1 : 0;
  const double exact = (left.number() - remainder) / divisor - borrow;
  const double quotient = std::floor(exact) + (exact - std::floor(exact) > 0.5 ? 1 : 0);
  return {quotient != 0 ? quotient : std::copysign(0.0, left.number() / divisor),
          std::copysign(borrow != 0 ? remainder + divisor : remainder, divisor)};
}

std::partial_ordering compare(const Value& left, const Value& right) {
  spend_steps(1);
  if (left.is(kString) && right.is(kString)) {
    spend_bytes(std::min(left.text().size(), right.text().size()));
    return left.text() <=> right.text();  // UTF-8 sorts as its characters do
  }
  if (is_list_or_tuple(left) && left.kind() == right.kind()) {
    const auto [first, second] = std::ranges::mismatch(left.items(), right.items(), equal);
    return first != left.end() && second != right.end()
               ? compare(*first, *second)
               : left.items().size() <=> right.items().size();
  }
  return integer_operands("ordering", left, right) ? left.integer() <=> right.integer()
                                                   : left.number() <=> right.number();
}

}  // namespace

Value negate(const Value& value) {
  return value.is_integral() ? Value(narrow(-Wide{value.integer()})) : Value(-value.number());
}

Value unary_plus(const Value& value) {
  return value.is_integral() ? Value(value.integer()) : Value(value.number());
}

Value add(const Value& left, const Value& right) {
  if (left.is(kString) && right.is(kString)) {
    return left.is_markup() || right.is_markup()
               ? join_texts(escape_html(left), escape_html(right)).with_markup(true)
               : join_texts(left, right);
  }
  if (is_list_or_tuple(left) && left.kind() == right.kind()) {
    check_memory((left.items().size() + right.items().size()) * sizeof(Value));
    Items items = left.items();
    items.insert(items.end(), right.begin(), right.end());
    return Value::sequence(left.kind(), std::move(items));
  }
  return integer_operands("+", left, right) ? Value(narrow(Wide{left.integer()} + right.integer()))
                                            : Value(left.number() + right.number());
}

Value subtract(const Value& left, const Value& right) {
  return integer_operands("-", left, right) ? Value(narrow(Wide{left.integer()} - right.integer()))
                                            : Value(left.number() - right.number());
}

Value multiply(const Value& left, const Value& right) {
  if ((left.is(kString) || is_list_or_tuple(left)) && right.is_integral()) {
    return repeat(left, right.integer());
  }
  if ((right.is(kString) || is_list_or_tuple(right)) && left.is_integral()) {
    return repeat(right, left.integer());
  }
  return integer_operands("*", left, right) ? Value(narrow(Wide{left.integer()} * right.integer()))
                                            : Value(left.number() * right.number());
}

Value divide(const Value& left, const Value& right) {
  integer_operands("/", left, right);
  if (right.number() == 0) {
    fail("division by zero");
  }
  return left.number() / right.number();
}

Value floor_divide(const Value& left, const Value& right) {
  return divide_down("//", left, right).quotient;
}

Value modulo(const Value& left, const Value& right) {
  return left.is(kString) ? format_percent(left, right) : divide_down("%", left, right).remainder;
}

Value power(const Value& left, const Value& right) {
  if (integer_operands("**", left, right) && right.integer() >= 0) {
    int64_t result = 1;
    int64_t base = left.integer();
    for (int64_t exponent = right.integer(); exponent > 0; exponent /= 2) {
      result = exponent % 2 == 1 ? narrow(Wide{result} * base) : result;
      base = exponent > 1 ? narrow(Wide{base} * base) : base;
    }
    return result;
  }
  const double result = std::pow(left.number(), right.number());
  if (!std::isfinite(result) && std::isfinite(left.number()) && std::isfinite(right.number())) {
    fail("{} ** {} has no finite real value", repr(left), repr(right));
  }
  return result;
}

Value concatenate(const Value& left, const Value& right) {
  return join_texts(to_text(left), to_text(right));
}

bool not_equal(const Value& left, const Value& right) {
  return !equal(left, right);
}

bool less(const Value& left, const Value& right) {
  return std::is_lt(compare(left, right));
}

bool less_or_equal(const Value& left, const Value& right) {
  return std::is_lteq(compare(left, right));
}

bool greater(const Value& left, const Value& right) {
  return std::is_gt(compare(left, right));
}

bool greater_or_equal(const Value& left, const Value& right) {
  return std::is_gteq(compare(left, right));
}

bool is_in(const Value& item, const Value& container) {
  if (container.is(kString)) {
    return search(container.text(), item.text()) != std::string_view::npos;
  }
  if (container.is(kDict)) {
    return container.members().find(item) != nullptr;
  }
  return std::ranges::any_of(iterate(container),
                             [&](const Value& candidate) { return equal(candidate, item); });
}

bool is_not_in(const Value& item, const Value& container) {
  return !is_in(item, container);
}

int64_t truncate_to_integer(const Value& number) {
  if (number.is_integral()) {
    return number.integer();
  }
  if (!(std::abs(number.number()) < 0x1p63)) {
    fail("{} does not fit an integer of 64 bits", repr(number));
  }
  return static_cast<int64_t>(number.number());
}

}  // namespace sapwood::jinja
