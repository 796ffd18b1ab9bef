// The flags of speculative decoding.
#include <limits>

#include "cli/settings.h"
#include "ops/tree_mask.h"

namespace sapwood::cli {

// clang-format off

FlagGroup speculation_flags(Settings& settings) {
  SpeculationChoices& choices = settings.engine.speculation;
  return {"Speculative decoding", {
    {"speculative-algorithm speculative-algo",
     bind::choice(choices.algorithm, {{"none", DraftAlgorithm::kNone},
                                      {"NGRAM ngram", DraftAlgorithm::kNgram},
                                      {"STANDALONE standalone", DraftAlgorithm::kStandalone},
                                      {"EAGLE eagle", DraftAlgorithm::kEagle},
                                      {"EAGLE3 eagle3", DraftAlgorithm::kEagle3},
                                      {"NEXTN nextn", DraftAlgorithm::kNextN}}),
     "Where drafts come from: the sequence itself, a small model, a trained head, or the model's "
     "own layer for multi-token prediction."},
    {"speculative-draft-model-path speculative-draft-model",
     bind::text(choices.model_path, "MODEL"),
     "The small model or the head: a folder, or an id on the hub."},
    {"speculative-draft-model-revision", bind::text(choices.revision, "NAME"),
     "A branch, tag or commit of that. Default: main."},
    {"speculative-num-steps", bind::integer(choices.steps, 1, TreeMask::kReach - 1),
     "How far ahead to draft. Default: as far as pays, by measured acceptance and step times."},
    {"speculative-eagle-topk", bind::integer(choices.top_k, 1, 16),
     "The branches at each step. Default: 1, a chain."},
    {"speculative-num-draft-tokens", bind::integer(choices.draft_tokens, 2, TreeMask::kReach),
     "The tokens that one step verifies, the last sampled one included. It pins the depth too."},
    {"speculative-draft-kv-cache-dtype",
     bind::choice(choices.cache_type, {{"auto", CacheType::kAuto},
                                       {"bfloat16 bf16", CacheType::kBFloat16},
                                       {"fp8_e4m3", CacheType::kFp8},
                                       {"fp8_e5m2", CacheType::kFp8E5M2}}),
     "The type of the draft's cached keys and values. Auto follows --kv-cache-dtype."},
    {"speculative-ngram-max-trie-depth speculative-ngram-max-match-window-size",
     bind::integer(choices.longest_match, 1, 256),
     "How many of a sequence's last tokens NGRAM tries to find earlier in it."},
    {"speculative-ngram-max-bfs-breadth",
     bind::integer(choices.ngram_branches, 1, std::numeric_limits<int>::max()),
     "The branches of NGRAM's trees, of which it uses at most 4. Default: --speculative-eagle-topk."},
  }};
}

// clang-format on

}  // namespace sapwood::cli
