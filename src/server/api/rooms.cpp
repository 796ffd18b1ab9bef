#include "server/api/rooms.h"

#include <algorithm>
#include <limits>

#include "server/api/settings.h"

namespace sapwood {
namespace {

// SGLang's health checks and benchmarks name this host to mean that there is no peer.
constexpr std::string_view kNoHost = "2.2.2.2";

// A list has an entry for each prompt, or for each choice of a single prompt.
Fields fields_of_prompt(Fields& fields, size_t prompt, size_t prompts) {
  const Json& rooms = fields.get("bootstrap_room");
  const bool is_by_choice = prompts == 1 && rooms.is_array() && !rooms.as_array().empty();
  return fields.item(prompt, is_by_choice ? rooms.as_array().size() : prompts);
}

bool names_room(Fields& item) {
  return item.has("bootstrap_room") && item.get("bootstrap_host") != kNoHost;
}

Room read_room(Fields& item) {
  constexpr int kMaxPort = std::numeric_limits<uint16_t>::max();
  return {.host = item.required_text("bootstrap_host", kMaxNameBytes),
          .port = static_cast<int>(
              item.integer("bootstrap_port", 1, kMaxPort).value_or(Room::kUsualPort)),
          .number = item.integer("bootstrap_room", 0).value_or(0)};
}

}  // namespace

void read_rooms(Fields& fields, Handoff role, Job& job) {
  if (role == Handoff::kNone) {
    return;
  }
  for (size_t prompt = 0; prompt < job.prompts.size(); ++prompt) {
    Fields item = fields_of_prompt(fields, prompt, job.prompts.size());
    if (!names_room(item)) {
      continue;
    }
    Generation& generation = job.prompts[prompt].generation;
    generation.room = read_room(item);
    if (role == Handoff::kPrefill) {
      generation.request.max_new_tokens = std::min(generation.request.max_new_tokens, 1);
      generation.request.min_new_tokens = 0;
    }
  }
}

bool is_scored_by_peer(Fields& item, Handoff role) {
  return role == Handoff::kDecode && names_room(item);
}

}  // namespace sapwood
