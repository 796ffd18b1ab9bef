// The "normalizer" of tokenizer.json, which rewrites text before it is cut into words.
#pragma once

#include <functional>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/words.h"

namespace sapwood::tokenization {

class Normalizer {
 public:
  using Step = std::function<void(Passage&)>;

  explicit Normalizer(const Json& component);

  Passage normalize(Passage passage) const;

 private:
  std::vector<Step> steps_;
};

// `append(out, code, bytes)` writes what a character becomes.
void rewrite_characters(Passage& passage, const auto& append) {
  std::string rewritten;
  rewritten.reserve(passage.text.size());
  for (std::string_view rest = passage.text; !rest.empty();) {
    const Character character = first_character(rest);
    append(rewritten, character.code, rest.substr(0, character.bytes));
    passage.starts_input &= !rewritten.empty();
    rest.remove_prefix(character.bytes);
  }
  passage.text = std::move(rewritten);
}

}  // namespace sapwood::tokenization
