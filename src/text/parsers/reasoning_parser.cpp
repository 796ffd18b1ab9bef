#include "text/parsers/reasoning_parser.h"

#include <algorithm>

#include "text/parsers/pattern.h"

namespace sapwood {

ReasoningParser::ReasoningParser(const ReasoningFormat& format, ReasoningStart start)
    : format_(format),
      has_reasoned_(start == ReasoningStart::kOpened || start == ReasoningStart::kMidway) {
  if (start == ReasoningStart::kMidway || start == ReasoningStart::kClosed) {
    state_ = has_reasoned_ ? State::kReasoning : State::kAnswer;
  }
}

void ReasoningParser::push(std::string_view text, Ending ending, Pieces& out) {
  buffer_ += text;
  std::string_view input = buffer_;
  const bool is_last = ending != Ending::kNotYet;
  for (bool goes_on = true; goes_on;) {
    goes_on = state_ == State::kStart       ? read_start(input, is_last)
              : state_ == State::kReasoning ? read_reasoning(input, is_last, out)
                                            : read_answer(input, is_last, out);
  }
  buffer_.erase(0, buffer_.size() - input.size());
}

// A model may write the opening marker although the prompt has done so.
bool ReasoningParser::read_start(std::string_view& input, bool is_last) {
  const Match open = Match(input).then(" ").then(format_.open);
  if (open.is_partial() && !is_last) {
    return false;
  }
  input.remove_prefix(open.found() ? open.size() : 0);
  if (open.found() || has_reasoned_) {
    open_reasoning();
  } else {
    state_ = State::kAnswer;
  }
  return true;
}

bool ReasoningParser::read_reasoning(std::string_view& input, bool is_last, Pieces& out) {
  const size_t end =
      std::min(find_marker(input, format_.close), find_marker(input, format_.interruption));
  const std::string_view marker = input.substr(end);
  const bool is_closed = marker.starts_with(format_.close);
  const bool is_over =
      is_closed || (!format_.interruption.empty() && marker.starts_with(format_.interruption));
  const size_t taken = is_over || !is_last ? end : input.size();
  reasoning_.put(input.substr(0, taken), Piece::Kind::kReasoning, out);
  input.remove_prefix(taken + (is_closed ? format_.close.size() : 0));
  if (is_over) {
    reasoning_.drop_held();
    state_ = State::kAnswer;
    is_after_close_ = true;
  } else if (is_last) {
    reasoning_.flush(Piece::Kind::kReasoning, out);
  }
  return is_over;
}

bool ReasoningParser::read_answer(std::string_view& input, bool is_last, Pieces& out) {
  const std::string_view plain =
      format_.framing.empty() ? input : input.substr(0, input.find(format_.open.front()));
  put_answer(plain, out);
  input.remove_prefix(plain.size());
  return !input.empty() && read_framing(input, is_last, out);
}

bool ReasoningParser::read_framing(std::string_view& input, bool is_last, Pieces& out) {
  Match marker = Match(input).then(format_.open);
  if (marker.found()) {
    open_reasoning();
  }
  bool is_undecided = marker.is_partial();
  for (size_t index = 0; index < format_.framing.size() && !marker.found(); ++index) {
    marker = Match(input).then(format_.framing[index]);
    is_undecided |= marker.is_partial();
  }
  if (marker.found()) {
    input.remove_prefix(marker.size());
  } else if (is_undecided && !is_last) {
    return false;
  } else {
    put_answer(input.substr(0, 1), out);
    input.remove_prefix(1);
  }
  return true;
}

void ReasoningParser::open_reasoning() {
  state_ = State::kReasoning;
  has_reasoned_ = true;
  reasoning_.drop_until_text();
}

void ReasoningParser::put_answer(std::string_view text, Pieces& out) {
  text = is_after_close_ ? trim_start(text) : text;
  is_after_close_ &= text.empty();
  append_piece(out, Piece::Kind::kText, text);
}

}  // namespace sapwood
