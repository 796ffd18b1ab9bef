// Reads tokenizer.json. Nearly all of it is the vocabulary and the merges, which go straight into
// flat lists: building a Json of them would take most of the server's start-up time.
#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/merges.h"
#include "text/tokenizer/vocabulary.h"

namespace sapwood::tokenization {

struct TokenizerFile {
  Json components;  // everything but the lists below
  StringList spellings;
  std::vector<TokenId> ids;  // of `spellings`
  StringList merge_parts;    // left, right, left, right and so on, best rank first
  MergeRanking merge_ranking = MergeRanking::kAsListed;
  std::vector<double> scores{};  // of `spellings`, in a Unigram model
};

TokenizerFile parse_tokenizer_file(std::string_view text);

}  // namespace sapwood::tokenization
