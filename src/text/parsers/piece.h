// What the parsers make of a reply.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sapwood {

struct Piece {
  enum class Kind {
    kReasoning,
    kText,
    kCall,       // begins a call; the text is the function's name
    kArguments,  // more JSON of the latest call
    kCallEnd,    // follows a call that the model has written whole, and no other
  };

  Kind kind;
  std::string text;

  bool operator==(const Piece&) const = default;
};

using Pieces = std::vector<Piece>;

// Joins the text to the last piece if that is of the same kind. Adds nothing for an empty text.
void append_piece(Pieces& pieces, Piece::Kind kind, std::string_view text);

// What follows a stretch of a parser's input.
enum class Ending {
  kNotYet,
  kStopped,  // the model has ended its reply
  kCut,      // a limit has
};

// Passes text on, but holds back whitespace at its end, which a marker may yet claim.
class Trimmer {
 public:
  void put(std::string_view text, Piece::Kind kind, Pieces& out);
  void flush(Piece::Kind kind, Pieces& out);
  void drop_held() { held_.clear(); }
  void drop_until_text() { is_dropping_ = true; }
  bool has_passed_text() const { return has_passed_text_; }

 private:
  std::string held_;
  bool is_dropping_ = false;
  bool has_passed_text_ = false;
};

}  // namespace sapwood
