#include "text/template/jinja/evaluate.h"

#include "text/template/jinja/access.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/operators.h"

namespace sapwood::jinja {
namespace {

using enum Expression::Type;

// In order, which C++ does not promise for the arguments of a function.
Items evaluate_operands(const Expression& expression, const Scope& scope) {
  Items values;
  values.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) {
    values.push_back(evaluate(operand, scope));
  }
  return values;
}

Value evaluate_dict(const Expression& dict, const Scope& scope) {
  const Items parts = evaluate_operands(dict, scope);
  Members members;
  for (size_t index = 0; index < parts.size(); index += 2) {
    members.set(parts[index], parts[index + 1]);
  }
  return members;
}

bool evaluate_comparisons(const Expression& chain, const Scope& scope) {
  Value left = evaluate(chain.operands[0], scope);
  for (const Expression& link : std::span(chain.operands).subspan(1)) {
    Value right = evaluate(link.operands[0], scope);
    if (!link.relation(left, right)) {
      return false;
    }
    left = std::move(right);
  }
  return true;
}

// All operands but the first, which is the callee or `self`.
Arguments evaluate_arguments(std::string_view callee, const Expression& call, const Scope& scope) {
  Arguments arguments{.callee = callee};
  for (const Expression& argument : std::span(call.operands).subspan(1)) {
    if (argument.type == kKeyword) {
      arguments.keywords.set(argument.constant, evaluate(argument.operands[0], scope));
    } else if (argument.type == kSpread) {
      const Value items = iterate(evaluate(argument.operands[0], scope));
      arguments.positional.insert(arguments.positional.end(), items.begin(), items.end());
    } else if (argument.type == kSpreadKeywords) {
      for (const Value& pair : pairs_of(evaluate(argument.operands[0], scope))) {
        arguments.keywords.set(pair.items()[0].text(), pair.items()[1]);
      }
    } else {
      arguments.positional.push_back(evaluate(argument, scope));
    }
  }
  return arguments;
}

Value evaluate_builtin(const Expression& call, const Scope& scope) {
  const auto require = call.type == kFilter ? require_filter : require_test;
  const Builtin& builtin = call.builtin != nullptr ? *call.builtin : require(call.name());
  const Value self = evaluate(call.operands[0], scope);
  return builtin.call(self, evaluate_arguments(builtin.name, call, scope));
}

// transformers' sandbox refuses to change any list, but Kimi's templates keep a queue in a
// namespace. Lists are immutable here, so the namespace gets a new one.
std::optional<Value> change_held_list(const Expression& method, const Value& list,
                                      const Arguments& arguments, const Scope& scope) {
  const Expression& place = method.operands[0];
  const bool appends = method.name() == "append";
  if (!(appends || method.name() == "pop") || !list.is(Kind::kList) || place.type != kAttribute ||
      place.operands[0].type != kName) {
    return std::nullopt;
  }
  Namespace* holder = as_namespace(scope.find(place.operands[0].constant));
  if (holder == nullptr) {
    return std::nullopt;
  }
  Items items = get_attribute(Value(*holder), place.constant).items();  // arguments may change it
  Value result;
  if (appends) {
    items.push_back(arguments.bind({{"object"}})[0]);
  } else {
    const int64_t given = arguments.bind({{"index", -1}})[0].integer();
    const int64_t index = given < 0 ? given + std::ssize(items) : given;
    if (index < 0 || index >= std::ssize(items)) {
      fail("pop index out of range");
    }
    result = items[index];
    items.erase(items.begin() + index);
  }
  holder->set(place.constant, std::move(items));
  return result;
}

Value evaluate_node(const Expression& node, const Scope& scope) {
  const auto operand = [&](size_t index) { return evaluate(node.operands[index], scope); };
  switch (node.type) {
    case kConstant:
      return node.constant;
    case kName:
      return scope.find(node.constant);
    case kList:
      return evaluate_operands(node, scope);
    case kTuple:
      return Value::tuple(evaluate_operands(node, scope));
    case kDict:
      return evaluate_dict(node, scope);
    case kAttribute:
      return get_attribute(operand(0), node.constant);
    case kItem:
    case kArithmetic: {
      const Value left = operand(0);
      return (node.type == kItem ? get_item : node.arithmetic)(left, operand(1));
    }
    case kSlice: {
      const Items parts = evaluate_operands(node, scope);
      return get_slice(parts[0], parts[1], parts[2], parts[3]);
    }
    case kNot:
      return !operand(0).is_true();
    case kMinus:
      return negate(operand(0));
    case kPlus:
      return unary_plus(operand(0));
    case kAnd:
    case kOr: {
      const Value left = operand(0);
      return left.is_true() == (node.type == kOr) ? left : operand(1);
    }
    case kComparisons:
      return evaluate_comparisons(node, scope);
    case kConditional:
      if (operand(0).is_true()) {
        return operand(1);
      }
      return node.operands.size() > 2 ? operand(2) : Value::missing("an inline 'if' has no 'else'");
    case kCall:
      return evaluate_call(node, scope);
    case kFilter:
    case kTest:
      return evaluate_builtin(node, scope);
    default:
      SAPWOOD_UNREACHABLE();  // the other types occur only inside their parents
  }
}

}  // namespace

Value evaluate(const Expression& expression, const Scope& scope) {
  try {
    const Nesting nesting;
    return evaluate_node(expression, scope);
  } catch (TemplateError& error) {
    error.line = error.line != 0 ? error.line : expression.line;
    throw;
  }
}

Value evaluate_call(const Expression& call, const Scope& scope, const Value* caller) {
  const Expression& callee = call.operands[0];
  const bool is_method = callee.type == kAttribute;
  const Value subject = evaluate(is_method ? callee.operands[0] : callee, scope);
  const std::string_view name =
      is_method || callee.type == kName ? std::string_view(callee.name()) : "the function";
  Arguments arguments = evaluate_arguments(name, call, scope);
  if (caller != nullptr) {
    arguments.keywords.set("caller", *caller);
  }
  // Calling a method directly spares the heap a bound one.
  if (const Builtin* method = is_method ? find_method(subject, name) : nullptr) {
    return call_method(*method, subject, arguments);
  }
  if (auto result =
          is_method ? change_held_list(callee, subject, arguments, scope) : std::nullopt) {
    return *std::move(result);
  }
  return (is_method ? get_attribute(subject, callee.constant) : subject).object().call(arguments);
}

}  // namespace sapwood::jinja
