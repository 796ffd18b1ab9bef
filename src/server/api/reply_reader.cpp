#include "server/api/reply_reader.h"

#include <algorithm>
#include <utility>

#include "server/random_id.h"

namespace sapwood {

ReplyReader::ReplyReader(const ChatRules& rules, const Tokenizer* tokenizer)
    : rules_(rules), tokenizer_(tokenizer), parser_(rules.reply) {
  if (rules.reply.format.reasoning != nullptr) {
    counter_.emplace(*rules.reply.format.reasoning, rules.reply.start);
  }
}

Pieces ReplyReader::read(const Chunk& chunk) {
  const bool has_stopped = chunk.finish && chunk.finish->reason == FinishReason::kStop;
  const Ending ending = has_stopped    ? Ending::kStopped
                        : chunk.finish ? Ending::kCut
                                       : Ending::kNotYet;
  Pieces pieces = parser_.push(chunk.text, ending);
  calls_ += std::ranges::count(pieces, Piece::Kind::kCall, &Piece::kind);
  whole_calls_ += std::ranges::count(pieces, Piece::Kind::kCallEnd, &Piece::kind);
  count_reasoning_tokens(chunk);
  if (has_stopped && whole_calls_ == calls_) {
    outcome_ = calls_ > 0 ? Outcome::kCalled : Outcome::kAnswered;
  } else if (chunk.finish && chunk.finish->reason != FinishReason::kAbort) {
    outcome_ = Outcome::kUnfinished;
  }
  if (!rules_.streams_reasoning) {
    pieces = hold_reasoning(pieces, chunk.finish.has_value());
  }
  return pieces;
}

std::string ReplyReader::call_id(std::string_view name, int index) const {
  switch (rules_.reply.format.tools->ids) {
    case CallIds::kRandom:
      return "call_" + random_id("").substr(0, 24);
    case CallIds::kNineCharacters:
      return random_id("").substr(0, 9);
    case CallIds::kCounted:
      return sapwood::format("functions.{}:{}", name, rules_.earlier_calls + index);
  }
  SAPWOOD_UNREACHABLE();
}

int ReplyReader::reasoning_tokens() const {
  return counter_ && counter_->has_reasoned() ? tokens_before_answer_ : 0;
}

void ReplyReader::count_reasoning_tokens(const Chunk& chunk) {
  Pieces unused;
  for (const TokenId token : chunk.tokens) {
    if (!counter_ || counter_->is_answering()) {
      return;
    }
    counter_->push(tokenizer_->token_bytes(token), Ending::kNotYet, unused);
    ++tokens_before_answer_;
  }
}

Pieces ReplyReader::hold_reasoning(const Pieces& pieces, bool is_last) {
  Pieces released;
  const auto release = [&] {
    append_piece(released, Piece::Kind::kReasoning, std::exchange(held_reasoning_, {}));
  };
  for (const Piece& piece : pieces) {
    if (piece.kind == Piece::Kind::kReasoning) {
      held_reasoning_ += piece.text;
    } else {
      release();
      released.push_back(piece);
    }
  }
  if (is_last) {
    release();
  }
  return released;
}

}  // namespace sapwood
