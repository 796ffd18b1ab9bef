// Computes the value of an expression.
#pragma once

#include "text/template/jinja/object.h"
#include "text/template/jinja/scope.h"

namespace sapwood::jinja {

Value evaluate(const Expression& expression, const Scope& scope);

// A kCall. If there is a `caller`, it joins the named arguments.
Value evaluate_call(const Expression& call, const Scope& scope, const Value* caller = nullptr);

}  // namespace sapwood::jinja
