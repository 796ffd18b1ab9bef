// Turns constraints into grammars over one vocabulary, and keeps those that were used last.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/id.h"
#include "grammar/constraint.h"

namespace sapwood {

struct GrammarVocabulary {
  std::vector<std::string> tokens;  // the bytes of each; one with none is never allowed
  int size = 0;                     // of the model's logits: at least as many
  std::vector<TokenId> end_tokens;  // allowed just where the text may end
  std::vector<TokenId> special_tokens;
};

struct GrammarLimits {
  std::chrono::milliseconds compile_time{10'000};
  int64_t compile_bytes = int64_t{1} << 30;
  int64_t cache_bytes = int64_t{256} << 20;
};

// Immutable. A Matcher follows a text through it.
struct Grammar;

// Safe to use from many threads.
class GrammarCompiler {
 public:
  // The longest run of whitespace between two tokens of JSON.
  static constexpr int kMaxWhitespace = 16;

  // `vocabulary` is called when the first constraint comes.
  explicit GrammarCompiler(std::function<GrammarVocabulary()> vocabulary,
                           const GrammarLimits& limits = {});
  ~GrammarCompiler();

  // Returns once the grammar is ready. Callers with the same constraint share one compilation.
  Result<std::shared_ptr<const Grammar>> compile(const Constraint& constraint);

 private:
  class Cache;
  std::unique_ptr<Cache> cache_;
};

}  // namespace sapwood
