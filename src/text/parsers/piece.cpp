#include "text/parsers/piece.h"

#include "text/parsers/pattern.h"

namespace sapwood {

void append_piece(Pieces& pieces, Piece::Kind kind, std::string_view text) {
  if (text.empty()) {
    return;
  }
  if (pieces.empty() || pieces.back().kind != kind) {
    pieces.push_back({kind, {}});
  }
  pieces.back().text += text;
}

void Trimmer::put(std::string_view text, Piece::Kind kind, Pieces& out) {
  text = is_dropping_ ? trim_start(text) : text;
  const size_t solid = text.find_last_not_of(kWhitespace) + 1;
  if (solid > 0) {
    held_ += text.substr(0, solid);
    flush(kind, out);
    is_dropping_ = false;
    has_passed_text_ = true;
  }
  held_ += text.substr(solid);
}

void Trimmer::flush(Piece::Kind kind, Pieces& out) {
  append_piece(out, kind, held_);
  held_.clear();
}

}  // namespace sapwood
