// The "normalizer" of tokenizer.json, which rewrites text before it is cut into words.
#pragma once

#include <functional>
#include <vector>

#include "base/json.h"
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

}  // namespace sapwood::tokenization
