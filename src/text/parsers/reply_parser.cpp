#include "text/parsers/reply_parser.h"

namespace sapwood {

ReplyParser::ReplyParser(const ReplyRules& rules) {
  if (rules.format.reasoning != nullptr) {
    reasoning_.emplace(*rules.format.reasoning, rules.start);
  }
  if (rules.format.tools != nullptr) {
    calls_.emplace(*rules.format.tools, rules.tools, rules.max_calls);
  }
}

Pieces ReplyParser::push(std::string_view text, Ending ending) {
  Pieces split;
  if (reasoning_) {
    reasoning_->push(text, ending, split);
  } else {
    append_piece(split, Piece::Kind::kText, text);
  }
  if (!calls_) {
    return split;
  }
  Pieces pieces;
  for (const Piece& piece : split) {
    if (piece.kind == Piece::Kind::kText) {
      calls_->push(piece.text, Ending::kNotYet, pieces);
    } else {
      calls_->interrupt(pieces);
      append_piece(pieces, piece.kind, piece.text);
    }
  }
  if (ending != Ending::kNotYet) {
    calls_->push({}, ending, pieces);
  }
  return pieces;
}

}  // namespace sapwood
