// The "pre_tokenizer" of tokenizer.json, which cuts text into words that no token crosses.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/words.h"

namespace sapwood::tokenization {

// The settings that the Metaspace pre-tokenizer and decoder share.
struct Metaspace {
  enum class Prepend { kNever, kFirst, kAlways };

  explicit Metaspace(const Json& step);

  std::string marker;  // stands for a space
  Prepend prepend;
};

class PreTokenizer {
 public:
  using Step = std::function<void(Words&)>;

  explicit PreTokenizer(const Json& component);

  Words split(Passage passage) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace sapwood::tokenization
