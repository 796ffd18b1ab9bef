// Parses one reply while it is written: first into reasoning and answer, then the answer's calls.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "text/parsers/call_parser.h"
#include "text/parsers/reasoning_parser.h"
#include "text/parsers/reply_format.h"

namespace sapwood {

// How the replies to one request are read.
struct ReplyRules {
  ReplyFormat format;
  ReasoningStart start = ReasoningStart::kUndecided;
  std::vector<Tool> tools;
  int max_calls = std::numeric_limits<int>::max();
};

// The pieces, once joined, do not depend on how the text is split.
class ReplyParser {
 public:
  // The rules must outlive the parser.
  explicit ReplyParser(const ReplyRules& rules);

  // `text` is whole characters, and so is every piece. Nothing may follow an ending.
  Pieces push(std::string_view text, Ending ending);

 private:
  std::optional<ReasoningParser> reasoning_;
  std::optional<CallParser> calls_;
};

}  // namespace sapwood
