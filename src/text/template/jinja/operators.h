// Python's operators. Integers have 64 bits, and overflow is an error.
#pragma once

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

Value negate(const Value& value);
Value unary_plus(const Value& value);

Value add(const Value& left, const Value& right);
Value subtract(const Value& left, const Value& right);
Value multiply(const Value& left, const Value& right);
Value divide(const Value& left, const Value& right);
Value floor_divide(const Value& left, const Value& right);
Value modulo(const Value& left, const Value& right);  // on a string: formatting
Value power(const Value& left, const Value& right);
Value concatenate(const Value& left, const Value& right);  // Jinja's `~`

bool not_equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
bool less_or_equal(const Value& left, const Value& right);
bool greater(const Value& left, const Value& right);
bool greater_or_equal(const Value& left, const Value& right);
bool is_in(const Value& item, const Value& container);
bool is_not_in(const Value& item, const Value& container);

// Python's `int` of a number.
int64_t truncate_to_integer(const Value& number);

}  // namespace sapwood::jinja
