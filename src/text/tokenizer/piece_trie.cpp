#include "text/tokenizer/piece_trie.h"

namespace sapwood::tokenization {

PieceTrie::PieceTrie(const Vocabulary& vocabulary, std::string_view prefix) {
  const auto for_each_piece = [&](const auto& visit) {
    for (TokenId token = 0; token < vocabulary.id_limit(); ++token) {
      const std::string_view spelling = vocabulary.spelling(token);
      if (spelling.size() > prefix.size() && spelling.starts_with(prefix)) {
        visit(token, spelling.substr(prefix.size()));
      }
    }
  };
  // Pieces share most of their edges, so the table stays far from full.
  size_t bytes = 1;
  for_each_piece([&](TokenId /*token*/, std::string_view piece) { bytes += piece.size(); });
  edges_.resize(bytes + bytes / 8);

  for_each_piece([&](TokenId token, std::string_view piece) {
    uint32_t node = kRoot;
    for (const char byte : piece) {
      const uint32_t place = place_of(node, byte);
      edges_[place].parent = node;
      edges_[place].byte = byte;
      node = place;
    }
    edges_[node].token = token;
  });
}

}  // namespace sapwood::tokenization
