#include "engine/requests/generation.h"

#include <iterator>
#include <utility>

namespace sapwood {
namespace {

template <class T>
void move_to_end(std::vector<T>& items, std::vector<T>& more) {
  items.insert(items.end(), std::make_move_iterator(more.begin()),
               std::make_move_iterator(more.end()));
}

}  // namespace

void Chunk::append(Chunk later) {
  move_to_end(tokens, later.tokens);
  text += later.text;
  move_to_end(output_scores, later.output_scores);
  move_to_end(prompt_scores, later.prompt_scores);
  move_to_end(states, later.states);
  cached_tokens = later.cached_tokens;
  replica = later.replica;
  tier_hits = later.tier_hits;
  retractions = later.retractions;
  queue_seconds = later.queue_seconds;
  acceptance += later.acceptance;
  weight_version = std::move(later.weight_version);
  finish = std::move(later.finish);
}

}  // namespace sapwood
