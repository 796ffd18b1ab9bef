#include "engine/requests/compilation.h"

#include <algorithm>
#include <utility>

#include "grammar/stop_patterns.h"

namespace sapwood {
namespace {

Status compile_stop_patterns(Generation& generation, bool has_tokenizer) {
  for (const std::string& source : std::exchange(generation.stop_patterns, {})) {
    if (!has_tokenizer) {
      return Error{.message = "stop_regex needs a tokenizer, and this server has none",
                   .param = "stop_regex"};
    }
    auto pattern = compile_stop_pattern(source);
    if (!pattern) {
      return Error{.message = "stop_regex cannot be compiled: " + pattern.error().message,
                   .param = "stop_regex"};
    }
    generation.compiled_stop_patterns.push_back(*std::move(pattern));
  }
  return Ok{};
}

}  // namespace

GrammarVocabulary grammar_vocabulary(const Tokenizer& tokenizer, int size,
                                     std::span<const TokenId> eos_tokens) {
  GrammarVocabulary vocabulary{.size = size};
  for (TokenId token = 0; token < std::min(size, tokenizer.size()); ++token) {
    vocabulary.tokens.emplace_back(tokenizer.token_bytes(token));
    if (tokenizer.is_special(token)) {
      vocabulary.special_tokens.push_back(token);
    }
  }
  vocabulary.end_tokens.assign(eos_tokens.begin(), eos_tokens.end());
  return vocabulary;
}

Status compile_generation(Generation& generation, GrammarCompiler& compiler, bool has_tokenizer,
                          std::span<const TokenId> eos_tokens) {
  if (generation.constraint.kind != Constraint::Kind::kNone && !generation.grammar) {
    if (!has_tokenizer) {
      return invalid("constrained output needs a tokenizer, and this server has none");
    }
    if (eos_tokens.empty()) {
      return invalid("constrained output ends with an EOS token, and this model declares none");
    }
    auto grammar = compiler.compile(generation.constraint);
    if (!grammar) {
      return grammar.error();
    }
    generation.grammar = *std::move(grammar);
    generation.constraint.text = std::string();
  }
  return compile_stop_patterns(generation, has_tokenizer);
}

}  // namespace sapwood
