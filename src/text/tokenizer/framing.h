// How special tokens surround one text, or a pair of texts that a model reads together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/id.h"

namespace sapwood {

struct TypedTokens {
  std::vector<TokenId> tokens;
  std::vector<uint8_t> types;  // of each token: BERT tells the texts of a pair apart by them
};

struct Framing {
  struct Piece {
    enum class Kind : uint8_t { kFirstText, kSecondText, kSpecialToken };

    Kind kind = Kind::kSpecialToken;
    TokenId token = 0;
    uint8_t type = 0;
  };

  // Cuts the ends off the texts, the longer one first, so that the result has at most `max_tokens`
  // if its special tokens allow that.
  TypedTokens apply(std::span<const TokenId> first, std::span<const TokenId> second,
                    size_t max_tokens = SIZE_MAX) const;

  std::vector<Piece> pieces;
};

struct Framings {
  Framing single{{{Framing::Piece::Kind::kFirstText}}};
  Framing pair{{{Framing::Piece::Kind::kFirstText}, {Framing::Piece::Kind::kSecondText, 0, 1}}};
};

}  // namespace sapwood
