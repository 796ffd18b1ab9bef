#include "engine/setup/expert_setup.h"

#include "base/error.h"
#include "layers/ferry.h"

namespace sapwood {

int choose_expert_groups(const MeshOptions& options) {
  const bool is_implied =
      options.expert_groups == 1 && options.traffic.dispatch != Dispatch::kGather;
  return is_implied || options.expert_groups == kGroupForEachRank ? options.tensor_ranks
                                                                  : options.expert_groups;
}

void check_traffic(const EngineOptions& options, const Mesh& mesh) {
  const ExpertTraffic& traffic = mesh.traffic;
  const bool tokens_travel = Ferry::serves_experts(mesh);
  if (!tokens_travel && (traffic.overlaps_two_batches || traffic.quantizes_tokens)) {
    throw StartupError(
        "{} needs --attn-dp-size above 1, or --moe-a2a-backend with --tp-size above 1",
        traffic.overlaps_two_batches ? "--enable-two-batch-overlap"
                                     : "--enable-quantized-dispatch");
  }
  // Which rank of a group adds a token's experts to its term depends on the token's place.
  if (tokens_travel && options.deterministic && mesh.attention_ranks() > 1) {
    throw StartupError(
        "--enable-deterministic-inference with --attn-dp-size or --moe-a2a-backend needs an "
        "--attn-dp-size that equals --tp-size");
  }
}

}  // namespace sapwood
