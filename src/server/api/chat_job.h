// Reads the body of a chat completion. The other conversational APIs rewrite theirs into one.
#pragma once

#include <string_view>

#include "server/api/reply_reader.h"
#include "server/api/routes.h"
#include "server/job.h"

namespace sapwood {

struct ChatJob {
  Job job;
  ChatRules rules;
};

// Failures go to `call.fields`.
ChatJob read_chat_job(Call& call, std::string_view id_prefix);

}  // namespace sapwood
