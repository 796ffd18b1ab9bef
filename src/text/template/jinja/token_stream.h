// The parsers' place in the tokens of a template.
#pragma once

#include <string_view>
#include <vector>

#include "text/template/jinja/lexer.h"

namespace sapwood::jinja {

class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // Past the last token, these keep returning kEnd.
  const Token& peek(size_t ahead = 0) const;
  const Token& next();

  int line() const { return peek().line; }
  size_t position() const { return position_; }

  // `spelling` is a symbol or a keyword.
  bool at(std::string_view spelling, size_t ahead = 0) const;
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  const std::string& expect_name();
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  // Whether `name` occurs between an earlier position and here.
  bool mentions_since(size_t start, std::string_view name) const;

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace sapwood::jinja
