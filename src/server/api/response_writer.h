// Words a reply of /v1/responses, as events or as a whole, and stores it when it ends.
#pragma once

#include <memory>

#include "server/api/reply_reader.h"
#include "server/api/routes.h"
#include "server/api/transcript.h"
#include "server/job.h"

namespace sapwood {

// A response that has just begun. It repeats much of its request.
Json empty_response(const Call& call);

// Completes an empty `response` to `conversation`. Failures go to `call.fields`.
std::unique_ptr<ReplyWriter> make_response_writer(Call& call, ChatRules rules, Json response,
                                                  Transcript conversation);

}  // namespace sapwood
