// The bootstrap fields that a router adds to a request for a prefill and a decode server.
#pragma once

#include "server/fields.h"
#include "server/job.h"
#include "step/room.h"

namespace sapwood {

// Gives each prompt its room, and on a prefill server a limit of one token. A server that is no
// part of a pair ignores the fields.
void read_rooms(Fields& fields, Handoff role, Job& job);

// Whether the router takes the logprobs of this prompt from the prefill server.
bool is_scored_by_peer(Fields& item, Handoff role);

}  // namespace sapwood
