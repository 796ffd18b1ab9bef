// How the served model writes its replies, settled once at start-up.
#pragma once

#include <vector>

#include "engine/engine.h"
#include "server/server.h"
#include "text/parsers/reply_format.h"

namespace sapwood {

struct ChatFormat {
  // Throws a StartupError if a flag names no parser.
  ChatFormat(const Engine& engine, const ServerOptions& options);

  ReplyFormat replies;
  // Many templates can show reasoning for a model that never writes any. Where a grammar gave such
  // a model the choice, it might open a thought by chance and never end it.
  bool reasons_unasked = false;
  // The special tokens in the markers of each.
  std::vector<TokenId> tool_tokens;
  std::vector<TokenId> reasoning_tokens;
};

}  // namespace sapwood
