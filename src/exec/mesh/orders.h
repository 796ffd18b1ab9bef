// What the first host asks of the others about a crew, and what they answer.
//
//   Verb      is followed by                                  and answered by
//   kLoad     a LoadOrder                                     a Report
//   kLaunch   a StepPlan, its pictures and its adapters       a Halt, from the speaker
//   kResume   the masks
//   kCollect
//   kRelease                                                  a Report
//   kRestore  the numbers of pages                            a Report
//   kDrop                                                     a Report
//   kShow                                                     each rank's DeviceCache
//   kOpenLane a PageLane; see remote_pages.h
//
// Each step is answered by its StepResult: on a CPU when it ends, and on a GPU, where the next may
// be launched first, at kCollect. The speaker is the crew's first host; from the others, a result
// has only its tokens.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "exec/adapters/adapter.h"
#include "exec/mesh/mesh_executor.h"
#include "exec/mesh/wire.h"

namespace sapwood {

struct Order {
  enum class Verb : int32_t {
    kLoad,
    kLaunch,
    kResume,
    kCollect,
    kRelease,
    kRestore,
    kDrop,
    kShow,
    kOpenLane
  };

  Verb verb = Verb::kLoad;
  int32_t executor = 0;  // a crew has two while its weights are replaced
};

struct LoadOrder {
  std::string source;  // the engine's name for some weights
  bool with_cache = true;
};

struct Report {
  std::string error{};  // if there is one, nothing else
  CommonRoom room{};
  std::string identity{};  // of the weights that have been loaded
};

// Where a launch has ended.
struct Halt {
  size_t mask_words = 0;
  std::vector<DraftedToken> trees;
};

// A member that is added to one of these types stops its binding from compiling.

inline auto fields(LoadOrder& order) {
  auto& [source, with_cache] = order;
  return std::tie(source, with_cache);
}

inline auto fields(Report& report) {
  auto& [error, room, identity] = report;
  auto& [limits, cache_tokens, weight_bytes] = room;
  auto& [slots, step_tokens, context_tokens, max_advance, pages] = limits;
  return std::tie(error, identity, cache_tokens, weight_bytes, slots, step_tokens, context_tokens,
                  max_advance, pages);
}

inline auto fields(Halt& halt) {
  auto& [mask_words, trees] = halt;
  return std::tie(mask_words, trees);
}

// The addresses of the planes travel, and only come back as those of copies.
inline auto fields(DeviceCache& cache) {
  auto& [backend, planes, layers, arrivals, layout, stage, open_remote_queue] = cache;
  auto& [page_tokens, groups, lookahead] = layout;
  return std::tie(planes, layers, page_tokens, groups, lookahead, stage);
}

inline auto fields(DeviceCache::Layer& own) {
  auto& [group, plane, layer, cuts] = own;
  return std::tie(group, plane, layer, cuts);
}

inline auto fields(PageCut& cut) {
  auto& [peer, rounds, sections, is_stripe] = cut;
  return std::tie(peer, rounds, sections, is_stripe);
}

inline auto fields(CacheGroup& group) {
  auto& [retention, planes] = group;
  return std::tie(retention, planes);
}

inline auto fields(Plane& plane) {
  auto& [name, format, page_bytes, layers, array_row_bytes] = plane;
  return std::tie(name, format, page_bytes, layers, array_row_bytes);
}

// What concerns cache tiers stays behind.
inline auto fields(StepPlan& plan) {
  auto& [id, bindings, before, rows, tokens, after, watched, biases, histories, backup, restores] =
      plan;
  return std::tie(id, bindings, before, rows, tokens, after, watched, biases, histories);
}

inline auto fields(TokenScore& score) {
  auto& [token, logprob, top, watched] = score;
  return std::tie(token, logprob, top, watched);
}

inline auto fields(RowResult& row) {
  auto& [slot, generation, token_count, prompt, output, states, drafted_tokens] = row;
  return std::tie(slot, generation, token_count, prompt, output, states, drafted_tokens);
}

inline auto fields(StepResult& result) {
  auto& [id, rows, tokens] = result;
  return std::tie(id, rows, tokens);
}

inline auto fields(Picture& picture) {
  auto& [width, height, rgb, rows, columns, hash] = picture;
  return std::tie(width, height, rgb, rows, columns, hash);
}

inline auto fields(Adapter& adapter) {
  auto& [identity, image, pinned] = adapter;
  return std::tie(identity, image, pinned);
}

}  // namespace sapwood
