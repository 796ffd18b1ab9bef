// Parses expressions, with Jinja's precedence. It is not quite Python's: a filter binds tighter
// than any binary operator, `-2 ** 2` is 4, and `**` groups to the left.
#pragma once

#include <string_view>

#include "text/template/jinja/syntax.h"
#include "text/template/jinja/token_stream.h"

namespace sapwood::jinja {

// Counts one level of a parser's recursion for as long as it lives, and fails at the limit.
class ParseDepth {
 public:
  ParseDepth(int& depth, int line);
  ParseDepth(const ParseDepth&) = delete;
  ~ParseDepth() { --depth_; }

 private:
  int& depth_;
};

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression expression();
  // One expression, or a tuple without brackets. `for` and `if` tags allow no conditional there.
  Expression tuple(bool with_conditional = true);
  // What can be assigned to: a name, `namespace.name`, or a tuple of those.
  Expression target();
  // One filter, its bar already read.
  Expression filter(Expression self);
  // A parameter of a macro.
  Expression parameter();

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression comma_separated(Rule item);
  Expression single_target();
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparisons();
  Expression arithmetic(int least_precedence);
  Expression filtered();
  Expression signed_operand();
  Expression postfix(Expression owner);
  Expression subscript(Expression owner);
  Expression primary();
  Expression literal();
  Expression collection(Expression::Type type, std::string_view closer);
  Expression test(Expression self);
  Expression with_arguments(Expression call);
  Expression argument();
  Expression bind_builtin(Expression::Type type, Expression self);

  TokenStream& tokens_;
  int depth_ = 0;
};

}  // namespace sapwood::jinja
