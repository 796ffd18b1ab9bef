// Splits a reply into reasoning and answer.
#pragma once

#include <string>
#include <string_view>

#include "text/parsers/formats.h"
#include "text/parsers/piece.h"

namespace sapwood {

// Where the prompt leaves the model.
enum class ReasoningStart {
  kUndecided,  // it may open its reasoning, as the first thing that it writes
  kOpened,
  kMidway,  // in reasoning that the request continues
  kClosed,
};

// Whitespace next to the markers is dropped.
class ReasoningParser {
 public:
  // The format must outlive the parser.
  ReasoningParser(const ReasoningFormat& format, ReasoningStart start);

  // Gives pieces of the kinds kReasoning and kText.
  void push(std::string_view text, Ending ending, Pieces& out);

  bool has_reasoned() const { return has_reasoned_; }
  bool is_answering() const { return state_ == State::kAnswer; }

 private:
  enum class State { kStart, kReasoning, kAnswer };

  // Each of these returns whether there is more to do with the input at hand.
  bool read_start(std::string_view& input, bool is_last);
  bool read_reasoning(std::string_view& input, bool is_last, Pieces& out);
  bool read_answer(std::string_view& input, bool is_last, Pieces& out);
  bool read_framing(std::string_view& input, bool is_last, Pieces& out);

  void open_reasoning();
  void put_answer(std::string_view text, Pieces& out);

  const ReasoningFormat& format_;
  State state_ = State::kStart;
  bool has_reasoned_;
  bool is_after_close_ = false;
  std::string buffer_;
  Trimmer reasoning_;
};

}  // namespace sapwood
