// The "post_processor" of tokenizer.json, which puts special tokens around a text.
#pragma once

#include <vector>

#include "base/id.h"
#include "base/json.h"

namespace sapwood::tokenization {

struct Frame {
  std::vector<TokenId> before;
  std::vector<TokenId> after;
};

// Every id in the result is below `id_limit`.
Frame read_post_processor(const Json& component, TokenId id_limit);

}  // namespace sapwood::tokenization
