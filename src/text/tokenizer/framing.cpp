#include "text/tokenizer/framing.h"

#include <algorithm>

namespace sapwood {

TypedTokens Framing::apply(std::span<const TokenId> first, std::span<const TokenId> second,
                           size_t max_tokens) const {
  using enum Piece::Kind;
  const size_t specials = std::ranges::count(pieces, kSpecialToken, &Piece::kind);
  const size_t room = max_tokens - std::min(max_tokens, specials);
  if (first.size() + second.size() > room) {
    auto& shorter = first.size() <= second.size() ? first : second;
    auto& longer = first.size() <= second.size() ? second : first;
    shorter = shorter.first(std::min(shorter.size(), room / 2));
    longer = longer.first(room - shorter.size());
  }
  TypedTokens framed;
  for (const Piece& piece : pieces) {
    const std::span tokens = piece.kind == kFirstText    ? first
                             : piece.kind == kSecondText ? second
                                                         : std::span(&piece.token, 1);
    framed.tokens.insert(framed.tokens.end(), tokens.begin(), tokens.end());
    framed.types.resize(framed.tokens.size(), piece.type);
  }
  return framed;
}

}  // namespace sapwood
