#include "text/template/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "text/template/jinja/error.h"
#include "text/template/jinja/expression_parser.h"

namespace sapwood::jinja {
namespace {

using enum Statement::Type;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  // Stops before the name of one of the tags in `enders`, or at the end of the template.
  Block statements(std::initializer_list<std::string_view> enders) {
    const ParseDepth depth(depth_, tokens_.line());
    Block block;
    while (tokens_.peek().type != Token::Type::kEnd) {
      const Token& token = tokens_.next();
      if (token.spelling == "{%") {
        if (std::ranges::count(enders, tokens_.peek().spelling) > 0) {
          break;
        }
        block.push_back(tag());
        tokens_.expect("%}");
        continue;
      }
      Statement& output = block.emplace_back(Statement{kOutput, token.line});
      if (token.type == Token::Type::kText) {
        output.expressions.push_back({.line = token.line, .constant = token.value});
      } else {
        output.expressions.push_back(parser_.tuple());
        tokens_.expect("}}");
      }
    }
    return block;
  }

 private:
  struct Tag {
    std::string_view name;
    Statement::Type type;
    void (Parser::*parse)(Statement&);
  };

  // Reads from the tag's name up to the "%}" of its last part.
  Statement tag() {
    static constexpr Tag kTags[] = {
        {"if", kIf, &Parser::condition},
        {"for", kFor, &Parser::loop},
        {"set", kSet, &Parser::assignment},
        {"with", kWith, &Parser::with},
        {"filter", kFilter, &Parser::filter_block},
        {"macro", kMacro, &Parser::macro},
        {"call", kCall, &Parser::call_block},
        {"break", kBreak, &Parser::loop_control},
        {"continue", kContinue, &Parser::loop_control},
        {"print", kOutput, &Parser::print},
        {"generation", kWith, &Parser::generation},
    };
    const int line = tokens_.line();
    const std::string& name = tokens_.expect_name();
    const Tag* found = std::ranges::find(kTags, name, &Tag::name);
    if (found == std::end(kTags)) {
      const bool is_stray = name.starts_with("end") || name == "else" || name == "elif";
      fail_at(line, "the tag '{}' is {}", name, is_stray ? "out of place" : "not supported");
    }
    Statement statement{found->type, line};
    (this->*found->parse)(statement);
    return statement;
  }

  // Ends the open tag, adds a block to `owner`, and returns which of `enders` closed it.
  std::string_view body(Statement& owner, std::initializer_list<std::string_view> enders) {
    tokens_.accept(":");
    tokens_.expect("%}");
    owner.blocks.push_back(statements(enders));
    if (tokens_.peek().type == Token::Type::kEnd) {
      fail_at(owner.line, "this block is never closed by '{}'", *std::rbegin(enders));
    }
    return tokens_.next().spelling;
  }

  void condition(Statement& statement) {
    std::string_view ender;
    do {
      statement.expressions.push_back(parser_.tuple(/*with_conditional=*/false));
      ender = body(statement, {"elif", "else", "endif"});
    } while (ender == "elif");
    if (ender == "else") {
      body(statement, {"endif"});
    }
  }

  void loop(Statement& statement) {
    statement.expressions.push_back(parser_.target());
    tokens_.expect("in");
    statement.expressions.push_back(parser_.tuple(/*with_conditional=*/false));
    if (tokens_.accept("if")) {
      statement.expressions.push_back(parser_.expression());
    }
    statement.is_recursive = tokens_.accept("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    const std::string_view ender = body(statement, {"else", "endfor"});
    in_loop_ = was_in_loop;
    if (ender == "else") {
      body(statement, {"endfor"});
    }
  }

  void loop_control(Statement& statement) {
    if (!in_loop_) {
      fail_at(statement.line, "'break' and 'continue' need a loop around them");
    }
  }

  void assignment(Statement& statement) {
    statement.expressions.push_back(parser_.target());
    if (tokens_.accept("=")) {
      statement.expressions.push_back(parser_.tuple());
      return;
    }
    statement.expressions.push_back(more_filters(body_text()));
    body(statement, {"endset"});
  }

  void filter_block(Statement& statement) {
    statement.expressions.push_back(more_filters(parser_.filter(body_text())));
    body(statement, {"endfilter"});
  }

  Expression body_text() const {
    return {.type = Expression::Type::kName, .line = tokens_.line(), .constant = kBodyName};
  }

  Expression more_filters(Expression value) {
    while (tokens_.accept("|")) {
      value = parser_.filter(std::move(value));
    }
    return value;
  }

  void with(Statement& statement) {
    while (!tokens_.at("%}")) {
      if (!statement.expressions.empty()) {
        tokens_.expect(",");
      }
      statement.expressions.push_back(parser_.target());
      tokens_.expect("=");
      statement.expressions.push_back(parser_.expression());
    }
    body(statement, {"endwith"});
  }

  // Marks the assistant's text for training. In a prompt, it is only a scope.
  void generation(Statement& statement) { body(statement, {"endgeneration"}); }

  void print(Statement& statement) { statement.expressions.push_back(parser_.expression()); }

  void macro(Statement& statement) {
    statement.expressions.push_back({.type = Expression::Type::kName,
                                     .line = statement.line,
                                     .constant = tokens_.expect_name()});
    parameters(statement);
    macro_body(statement, "endmacro");
  }

  void call_block(Statement& statement) {
    statement.expressions.emplace_back();
    if (tokens_.at("(")) {
      parameters(statement);
    }
    statement.expressions[0] = parser_.expression();
    if (statement.expressions[0].type != Expression::Type::kCall) {
      fail_at(statement.line, "the tag 'call' needs a call");
    }
    macro_body(statement, "endcall");
  }

  void parameters(Statement& statement) {
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      statement.expressions.push_back(parser_.parameter());
      if (!tokens_.at(")")) {
        tokens_.expect(",");
      }
    }
  }

  void macro_body(Statement& statement, std::string_view ender) {
    const size_t start = tokens_.position();
    const bool was_in_loop = std::exchange(in_loop_, false);
    body(statement, {ender});
    in_loop_ = was_in_loop;
    const auto takes = [&](std::string_view name) {
      return tokens_.mentions_since(start, name) &&
             std::none_of(statement.expressions.begin() + 1, statement.expressions.end(),
                          [&](const Expression& parameter) { return parameter.name() == name; });
    };
    statement.takes_varargs = takes("varargs");
    statement.takes_kwargs = takes("kwargs");
    statement.takes_caller = takes("caller");
  }

  TokenStream tokens_;
  ExpressionParser parser_{tokens_};
  int depth_ = 0;
  bool in_loop_ = false;
};

// As in Jinja, an unknown filter or test under a condition is an error only if it runs.
void check_builtins(const Expression& expression) {
  using enum Expression::Type;
  if ((expression.type == kFilter || expression.type == kTest) && expression.builtin == nullptr) {
    fail_at(expression.line, "the {} '{}' is not supported",
            expression.type == kFilter ? "filter" : "test", expression.name());
  }
  if (expression.type != kConditional) {
    std::ranges::for_each(expression.operands, check_builtins);
  }
}

void check_unconditional_builtins(const Block& block) {
  for (const Statement& statement : block) {
    if (statement.type != kIf) {
      std::ranges::for_each(statement.expressions, check_builtins);
      std::ranges::for_each(statement.blocks, check_unconditional_builtins);
    }
  }
}

}  // namespace

Block parse(std::string_view source) {
  Block block = Parser(source).statements({});
  check_unconditional_builtins(block);
  return block;
}

}  // namespace sapwood::jinja
