// What the compiler hands to matchers. Only this folder sees XGrammar.
#pragma once

#include <xgrammar/compiler.h>

#include <vector>

#include "base/id.h"

namespace sapwood {

struct Grammar {
  xgrammar::CompiledGrammar compiled;
  std::vector<TokenId> special_tokens;  // those that do not end the text
};

}  // namespace sapwood
