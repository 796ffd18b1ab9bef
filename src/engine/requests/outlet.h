// Where a request's progress goes, and all else that the engine's thread keeps for it.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "engine/requests/generation.h"
#include "engine/requests/transcriber.h"
#include "grammar/matcher.h"

namespace sapwood {

struct Outlet {
  Outlet(const Generation& generation, const Tokenizer* tokenizer, ChunkSink chunk_sink);

  void leave_queue();  // only the first call counts

  Transcriber transcriber;
  ChunkSink sink;
  PromptPictures pictures;  // kept to the end, since a retraction feeds the prompt again
  std::optional<Room> room;
  std::shared_ptr<const Adapter> adapter;
  std::unique_ptr<Matcher> matcher;  // while a constrained request needs masks
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
  std::optional<float> queue_seconds;  // once a step has taken it
};

}  // namespace sapwood
