#include "text/template/jinja/expression_parser.h"

#include <algorithm>

#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/operators.h"

namespace sapwood::jinja {
namespace {

using enum Expression::Type;

constexpr int kMaxParseDepth = 200;
constexpr int kMaxHeight = 500;

struct ArithmeticOperator {
  std::string_view symbol;
  int precedence;
  Value (*apply)(const Value&, const Value&);
};

constexpr ArithmeticOperator kArithmeticOperators[] = {
    {"+", 1, add},    {"-", 1, subtract},      {"~", 2, concatenate}, {"*", 3, multiply},
    {"/", 3, divide}, {"//", 3, floor_divide}, {"%", 3, modulo},      {"**", 4, power},
};

struct Relation {
  std::string_view symbol;
  bool (*holds)(const Value&, const Value&);
};

constexpr Relation kRelations[] = {
    {"==", equal},  {"!=", not_equal},        {"<", less},   {"<=", less_or_equal},
    {">", greater}, {">=", greater_or_equal}, {"in", is_in}, {"not", is_not_in},
};

void attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) {
    fail_at(operand.line, "an expression exceeds the limit of {} levels", kMaxHeight);
  }
  parent.operands.push_back(std::move(operand));
}

Expression leaf(Expression::Type type, int line, Value constant = {}) {
  return {.type = type, .line = line, .constant = std::move(constant)};
}

template <class... Others>
Expression node(Expression::Type type, Expression first, Others... others) {
  Expression made = leaf(type, first.line);
  attach(made, std::move(first));
  (attach(made, std::move(others)), ...);
  return made;
}

Expression named(Expression::Type type, const std::string& name, Expression operand) {
  Expression made = node(type, std::move(operand));
  made.constant = name;
  return made;
}

}  // namespace

ParseDepth::ParseDepth(int& depth, int line) : depth_(depth) {
  if (++depth_ > kMaxParseDepth) {
    fail_at(line, "the syntax exceeds the limit of {} levels", kMaxParseDepth);
  }
}

Expression ExpressionParser::expression() {
  const ParseDepth depth(depth_, tokens_.line());
  Expression result = disjunction();
  while (tokens_.accept("if")) {
    result = node(kConditional, disjunction(), std::move(result));
    if (tokens_.accept("else")) {
      attach(result, expression());
    }
  }
  return result;
}

Expression ExpressionParser::tuple(bool with_conditional) {
  return comma_separated(with_conditional ? &ExpressionParser::expression
                                          : &ExpressionParser::disjunction);
}

Expression ExpressionParser::target() {
  return comma_separated(&ExpressionParser::single_target);
}

Expression ExpressionParser::comma_separated(Rule item) {
  const ParseDepth depth(depth_, tokens_.line());
  Expression first = (this->*item)();
  if (!tokens_.at(",")) {
    return first;
  }
  Expression items = node(kTuple, std::move(first));
  while (tokens_.accept(",") && !tokens_.at(")") && !tokens_.at("}}") && !tokens_.at("%}")) {
    attach(items, (this->*item)());
  }
  return items;
}

Expression ExpressionParser::single_target() {
  if (tokens_.accept("(")) {
    Expression inner = target();
    tokens_.expect(")");
    return inner;
  }
  const int line = tokens_.line();
  Expression name = leaf(kName, line, tokens_.expect_name());
  if (tokens_.accept(".")) {
    return named(kAttribute, tokens_.expect_name(), std::move(name));
  }
  return name;
}

Expression ExpressionParser::parameter() {
  const int line = tokens_.line();
  const std::string& name = tokens_.expect_name();
  return tokens_.accept("=") ? named(kKeyword, name, expression()) : leaf(kName, line, name);
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (tokens_.accept("or")) {
    left = node(kOr, std::move(left), conjunction());
  }
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (tokens_.accept("and")) {
    left = node(kAnd, std::move(left), negation());
  }
  return left;
}

Expression ExpressionParser::negation() {
  if (!tokens_.accept("not")) {
    return comparisons();
  }
  const ParseDepth depth(depth_, tokens_.line());
  return node(kNot, negation());
}

Expression ExpressionParser::comparisons() {
  Expression chain = node(kComparisons, arithmetic(1));
  while (true) {
    const auto* found = std::ranges::find(kRelations, tokens_.peek().spelling, &Relation::symbol);
    if (found == std::end(kRelations)) {
      return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
    }
    if (tokens_.next().spelling == "not") {
      tokens_.expect("in");
    }
    Expression link = node(kRelation, arithmetic(1));
    link.relation = found->holds;
    attach(chain, std::move(link));
  }
}

Expression ExpressionParser::arithmetic(int least_precedence) {
  Expression left = filtered();
  while (true) {
    const auto* found = std::ranges::find(kArithmeticOperators, tokens_.peek().spelling,
                                          &ArithmeticOperator::symbol);
    if (found == std::end(kArithmeticOperators) || found->precedence < least_precedence) {
      return left;
    }
    const int line = tokens_.next().line;
    left = node(kArithmetic, std::move(left), arithmetic(found->precedence + 1));
    left.line = line;
    left.arithmetic = found->apply;
  }
}

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (true) {
    if (tokens_.accept("|")) {
      result = filter(std::move(result));
    } else if (tokens_.accept("is")) {
      result =
          tokens_.accept("not") ? node(kNot, test(std::move(result))) : test(std::move(result));
    } else if (tokens_.at("(")) {
      result = with_arguments(node(kCall, std::move(result)));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  if (!tokens_.at("-") && !tokens_.at("+")) {
    return postfix(primary());
  }
  const ParseDepth depth(depth_, tokens_.line());
  const Expression::Type type = tokens_.next().spelling == "-" ? kMinus : kPlus;
  return node(type, signed_operand());
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (tokens_.accept(".")) {
      owner = tokens_.peek().value.is(Kind::kInteger)
                  ? node(kItem, std::move(owner), literal())
                  : named(kAttribute, tokens_.expect_name(), std::move(owner));
    } else if (tokens_.accept("[")) {
      owner = subscript(std::move(owner));
      tokens_.expect("]");
    } else if (tokens_.at("(")) {
      owner = with_arguments(node(kCall, std::move(owner)));
    } else {
      return owner;
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  const auto bound = [&] {
    return tokens_.at(":") || tokens_.at("]") ? leaf(kConstant, tokens_.line()) : expression();
  };
  Expression first = tokens_.at(":") ? bound() : tuple();
  if (!tokens_.accept(":")) {
    return node(kItem, std::move(owner), std::move(first));
  }
  Expression slice = node(kSlice, std::move(owner), std::move(first), bound());
  tokens_.accept(":");
  attach(slice, bound());
  return slice;
}

Expression ExpressionParser::primary() {
  const int line = tokens_.line();
  if (tokens_.peek().type == Token::Type::kLiteral) {
    return literal();
  }
  if (tokens_.accept("[")) {
    return collection(kList, "]");
  }
  if (tokens_.accept("{")) {
    return collection(kDict, "}");
  }
  if (tokens_.accept("(")) {
    Expression inner = tokens_.at(")") ? leaf(kTuple, line) : tuple();
    tokens_.expect(")");
    return inner;
  }
  if (tokens_.peek().type != Token::Type::kName) {
    tokens_.fail_expecting("an expression");
  }
  const std::string& name = tokens_.next().spelling;
  if (name == "true" || name == "True" || name == "false" || name == "False") {
    return leaf(kConstant, line, name == "true" || name == "True");
  }
  return name == "none" || name == "None" ? leaf(kConstant, line) : leaf(kName, line, name);
}

// Strings that follow one another are one string.
Expression ExpressionParser::literal() {
  const Token& first = tokens_.next();
  if (!first.value.is(Kind::kString)) {
    return leaf(kConstant, first.line, first.value);
  }
  std::string text = first.value.text();
  while (tokens_.peek().value.is(Kind::kString)) {
    text += tokens_.next().value.text();
  }
  return leaf(kConstant, first.line, std::move(text));
}

Expression ExpressionParser::collection(Expression::Type type, std::string_view closer) {
  Expression items = leaf(type, tokens_.line());
  while (!tokens_.accept(closer)) {
    attach(items, expression());
    if (type == kDict) {
      tokens_.expect(":");
      attach(items, expression());
    }
    if (!tokens_.at(closer)) {
      tokens_.expect(",");
    }
  }
  return items;
}

Expression ExpressionParser::bind_builtin(Expression::Type type, Expression self) {
  const int line = tokens_.line();
  Expression call = named(type, tokens_.expect_name(), std::move(self));
  call.line = line;
  call.builtin = type == kFilter ? find_filter(call.name()) : find_test(call.name());
  return call;
}

Expression ExpressionParser::filter(Expression self) {
  return with_arguments(bind_builtin(kFilter, std::move(self)));
}

// A test may take one argument without brackets: `x is divisibleby 3`.
Expression ExpressionParser::test(Expression self) {
  Expression call = bind_builtin(kTest, std::move(self));
  const Token::Type following = tokens_.peek().type;
  const bool is_keyword = tokens_.at("else") || tokens_.at("or") || tokens_.at("and");
  if ((following == Token::Type::kName && !is_keyword) || following == Token::Type::kLiteral ||
      tokens_.at("[") || tokens_.at("{")) {
    attach(call, postfix(primary()));
  }
  return with_arguments(std::move(call));
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (tokens_.accept("(")) {
    while (!tokens_.accept(")")) {
      attach(call, argument());
      if (!tokens_.at(")")) {
        tokens_.expect(",");
      }
    }
  }
  return call;
}

Expression ExpressionParser::argument() {
  if (tokens_.accept("*")) {
    return node(kSpread, expression());
  }
  if (tokens_.accept("**")) {
    return node(kSpreadKeywords, expression());
  }
  return tokens_.at("=", 1) ? parameter() : expression();
}

}  // namespace sapwood::jinja
