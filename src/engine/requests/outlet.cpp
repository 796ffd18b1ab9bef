#include "engine/requests/outlet.h"

#include <utility>

namespace sapwood {

Outlet::Outlet(const Generation& generation, const Tokenizer* tokenizer, ChunkSink chunk_sink)
    : transcriber(generation, tokenizer),
      sink(std::move(chunk_sink)),
      pictures(generation.pictures),
      room(generation.room),
      adapter(generation.adapter) {
  if (generation.grammar) {
    // Tags are often special tokens.
    const bool has_tags = generation.constraint.kind == Constraint::Kind::kStructuralTag;
    matcher =
        std::make_unique<Matcher>(generation.grammar, has_tags || !generation.skip_special_tokens);
  }
}

void Outlet::leave_queue() {
  if (!queue_seconds) {
    queue_seconds =
        std::chrono::duration<float>(std::chrono::steady_clock::now() - submitted).count();
  }
}

}  // namespace sapwood
