#include "server/api/chat_format.h"

#include "base/log.h"

namespace sapwood {
namespace {

std::vector<TokenId> marker_tokens(const Tokenizer& tokenizer, const auto* format) {
  std::vector<TokenId> tokens;
  for (TokenId token = 0; format != nullptr && token < tokenizer.size(); ++token) {
    if (tokenizer.is_special(token) && is_marker(*format, tokenizer.token_bytes(token))) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace

ChatFormat::ChatFormat(const Engine& engine, const ServerOptions& options)
    : replies(ReplyFormat::choose(options.tool_call_parser, options.reasoning_parser,
                                  engine.chat_template())) {
  const Tokenizer* tokenizer = engine.tokenizer();
  if (tokenizer == nullptr) {
    replies = {};
    return;
  }
  tool_tokens = marker_tokens(*tokenizer, replies.tools);
  reasoning_tokens = marker_tokens(*tokenizer, replies.reasoning);
  reasons_unasked =
      replies.reasoning != nullptr &&
      (!is_automatic(options.reasoning_parser) || tokenizer->find_token(replies.reasoning->close));
  if (replies.tools != nullptr || replies.reasoning != nullptr) {
    log_info("tool calls are parsed as {}, and reasoning as {}",
             replies.tools != nullptr ? replies.tools->names.front() : "none",
             replies.reasoning != nullptr ? replies.reasoning->names.front() : "none");
  }
}

}  // namespace sapwood
