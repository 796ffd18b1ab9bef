// Reads the chunks of one choice of a chat into reasoning, text and tool calls.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/requests/generation.h"
#include "text/parsers/reply_parser.h"
#include "text/tokenizer/tokenizer.h"

namespace sapwood {

struct ChatRules {
  ReplyRules reply;
  int earlier_calls = 0;          // in the request's history
  bool streams_reasoning = true;  // if not, it comes in one piece
};

enum class Outcome {
  kAnswered,
  kCalled,      // it has stopped after calls that are all whole
  kUnfinished,  // it has met a limit, or left a call broken
  kAborted,
};

class ReplyReader {
 public:
  // Both must outlive the reader.
  ReplyReader(const ChatRules& rules, const Tokenizer* tokenizer);

  Pieces read(const Chunk& chunk);

  // `index` counts the calls of this choice.
  std::string call_id(std::string_view name, int index) const;

  int calls() const { return calls_; }
  // With the markers around them.
  int reasoning_tokens() const;
  // Once a chunk has finished.
  Outcome outcome() const { return outcome_; }

 private:
  void count_reasoning_tokens(const Chunk& chunk);
  Pieces hold_reasoning(const Pieces& pieces, bool is_last);

  const ChatRules& rules_;
  const Tokenizer* tokenizer_;
  ReplyParser parser_;
  std::optional<ReasoningParser> counter_;  // is given one token at a time
  int tokens_before_answer_ = 0;
  std::string held_reasoning_;
  int calls_ = 0;
  int whole_calls_ = 0;
  Outcome outcome_ = Outcome::kAborted;
};

}  // namespace sapwood
