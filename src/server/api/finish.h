// How a generation has ended, in the words that SGLang's and OpenAI's routes share.
#pragma once

#include <string_view>

#include "base/check.h"
#include "engine/requests/generation.h"
#include "server/json_writer.h"

namespace sapwood {

// The stop string, the stop token's id, or null.
inline void write_matched_stop(JsonWriter& json, const Finish& finish) {
  if (finish.stop_string) {
    json.value(*finish.stop_string);
  } else if (finish.stop_token) {
    json.value(*finish.stop_token);
  } else {
    json.value(nullptr);
  }
}

inline std::string_view finish_reason_name(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kAbort:
      return "abort";
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace sapwood
