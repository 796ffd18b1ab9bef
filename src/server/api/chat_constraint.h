// Joins a chat request's tools, thinking mode and output format into one constraint.
#pragma once

#include <optional>

#include "base/error.h"
#include "engine/requests/generation.h"
#include "text/parsers/reply_parser.h"

namespace sapwood {

struct CallDemand {
  bool is_required = false;
  bool is_parallel = true;
};

struct Thinking {
  std::optional<bool> asked;  // by the request
  bool is_habit = false;      // of the model
};

// `own` is the constraint that the request states itself, which comes to bind only the answer.
Result<Constraint> constrain_reply(const ReplyRules& rules, CallDemand demand, Thinking thinking,
                                   const Constraint& own);

}  // namespace sapwood
