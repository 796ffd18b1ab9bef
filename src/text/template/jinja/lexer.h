// Cuts a template into tokens. Comments, raw blocks and all whitespace control end here, with
// Jinja's trim_blocks and lstrip_blocks on, as transformers has them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

struct Token {
  enum class Type {
    kText,     // outside the tags
    kSymbol,   // an operator, a bracket, or one of {{ }} {% %}
    kName,     // keywords too
    kLiteral,  // a number or a string
    kEnd,
  };

  Type type;
  int line;
  std::string spelling;  // of a symbol or a name
  Value value;           // of text or a literal
};

// The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace sapwood::jinja
