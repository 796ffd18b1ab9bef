// Compiles what a generation says in grammars and regular expressions.
#pragma once

#include <span>

#include "engine/requests/generation.h"
#include "grammar/compiler.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood {

// `size` is the model's vocabulary, which may be larger or smaller than the tokenizer's.
GrammarVocabulary grammar_vocabulary(const Tokenizer& tokenizer, int size,
                                     std::span<const TokenId> eos_tokens);

// Does nothing the second time.
Status compile_generation(Generation& generation, GrammarCompiler& compiler, bool has_tokenizer,
                          std::span<const TokenId> eos_tokens);

}  // namespace sapwood
