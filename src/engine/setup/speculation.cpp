#include "engine/setup/speculation.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/hub.h"
#include "checkpoint/quantization.h"
#include "engine/setup/setup.h"
#include "models/drafts/drafts.h"
#include "ops/tree_mask.h"

namespace sapwood {
namespace {

// How deep adaptation may go, and the depth of a tree that only its number of tokens pins.
constexpr int kLookUpDepth = 15;
constexpr int kModelDepth = 5;
constexpr int kTreeSideTokens = 2;

// A look-up finds nothing worth verifying beyond these, and each costs a search.
constexpr int kLookUpBranches = 4;

// Where both are given, SGLang goes by the tokens for NGRAM, and by the steps for a model's chain.
RoundShape choose_look_up(const SpeculationChoices& choices) {
  const int depth =
      choices.draft_tokens ? *choices.draft_tokens - 1 : choices.steps.value_or(kLookUpDepth);
  const int breadth =
      std::min(choices.ngram_branches.value_or(choices.top_k.value_or(1)), kLookUpBranches);
  const int width = choices.draft_tokens.value_or(
      std::min(1 + depth + std::min(kTreeSideTokens, breadth - 1), TreeMask::kReach));
  return {depth, std::min(breadth, width - 1), width};
}

RoundShape choose_shape(const SpeculationChoices& choices) {
  if (choices.algorithm == DraftAlgorithm::kNgram) {
    return choose_look_up(choices);
  }
  RoundShape shape{.breadth = choices.top_k.value_or(1)};
  if (!shape.is_tree()) {
    shape.depth = choices.steps.value_or(choices.draft_tokens.value_or(1 + kModelDepth) - 1);
    shape.width = shape.depth + 1;
    return shape;
  }
  shape.depth = choices.steps.value_or(kModelDepth);
  shape.width = choices.draft_tokens.value_or(
      std::min({shape.nodes(), 1 + shape.depth + kTreeSideTokens, TreeMask::kReach}));
  if (shape.width > shape.nodes() || shape.positions() > TreeMask::kReach) {
    throw StartupError(
        "--speculative-num-steps {} and --speculative-eagle-topk {} draft {} tokens in {} "
        "positions, but --speculative-num-draft-tokens asks for {}, and positions are limited to "
        "{}",
        shape.depth, shape.breadth, shape.nodes(), shape.positions(), shape.width,
        TreeMask::kReach);
  }
  // No node of the final tree can be deeper, or have more siblings.
  shape.depth = std::min(shape.depth, shape.width - 1);
  shape.breadth = std::min(shape.breadth, shape.width - 1);
  return shape;
}

std::filesystem::path resolve_draft(const SpeculationChoices& choices, bool needs_weights) {
  return resolve_model({.path_or_id = choices.model_path,
                        .revision = choices.revision,
                        .needs_weights = needs_weights});
}

Quantization quantization_of(const SpeculationOptions& draft, bool is_dummy) {
  return {draft.config["quantization_config"], "", is_dummy};
}

// EAGLE and NEXTN are two names for one algorithm: the files decide which head it is.
DraftFactory describe_draft(DraftAlgorithm algorithm, const Config& config,
                            const ModelDescription& target) {
  if (algorithm == DraftAlgorithm::kStandalone) {
    const ModelDescription draft = describe_model(config);
    return drafts::standalone(draft.vocabulary, draft.build);
  }
  if (algorithm == DraftAlgorithm::kEagle3) {
    return drafts::eagle3(config);
  }
  const bool is_predictor = target.predictor && config.text("model_type", "") == target.model_type;
  return is_predictor ? target.predictor : drafts::eagle(config);
}

void choose_draft(const EngineOptions& options, const ModelDescription& target,
                  SpeculationOptions& speculation) {
  const SpeculationChoices& choices = options.speculation;
  if (choices.model_path.empty()) {
    if (choices.algorithm != DraftAlgorithm::kEagle &&
        choices.algorithm != DraftAlgorithm::kNextN) {
      throw StartupError("this --speculative-algorithm needs --speculative-draft-model-path");
    }
    if (!target.predictor) {
      throw StartupError(
          "this {} model has no layer for multi-token prediction; name a head with "
          "--speculative-draft-model-path",
          target.model_type);
    }
    speculation.draft_name = "in the model's own checkpoint";
    speculation.build = target.predictor;
    return;
  }
  speculation.draft_name = choices.model_path;
  try {
    const Config config = Config::read(resolve_draft(choices, /*needs_weights=*/false));
    speculation.config = config.json();
    speculation.build = describe_draft(choices.algorithm, config, target);
    speculation.weights =
        quantization_of(speculation, /*is_dummy=*/true).open_dummy(options.seed.value_or(0));
  } catch (const StartupError& error) {
    throw StartupError("the draft {} cannot be used: {}", choices.model_path, error.what());
  }
}

}  // namespace

std::optional<SpeculationOptions> choose_speculation(const EngineOptions& options,
                                                     const ModelDescription& target) {
  const SpeculationChoices& choices = options.speculation;
  const bool is_pinned = choices.steps || choices.draft_tokens;
  if (choices.algorithm == DraftAlgorithm::kNone) {
    if (is_pinned || choices.top_k || !choices.model_path.empty()) {
      throw StartupError("the other --speculative flags need a --speculative-algorithm");
    }
    return std::nullopt;
  }
  if (options.deterministic) {
    throw StartupError("--enable-deterministic-inference cannot go with --speculative-algorithm");
  }
  SpeculationOptions speculation{.largest = choose_shape(choices),
                                 .adapts = !is_pinned,
                                 .longest_match = choices.longest_match};
  if (choices.cache_type != CacheType::kAuto) {
    EngineOptions drafts = options;
    drafts.cache_type = choices.cache_type;
    speculation.cache_code = choose_cache_code(drafts);
  }
  if (choices.algorithm != DraftAlgorithm::kNgram) {
    choose_draft(options, target, speculation);
  } else if (!choices.model_path.empty()) {
    throw StartupError("NGRAM has no use for --speculative-draft-model-path");
  }
  return speculation;
}

const Checkpoint* open_draft_weights(const EngineOptions& options,
                                     std::optional<SpeculationOptions>& speculation) {
  if (!speculation || !speculation->weights) {
    return nullptr;
  }
  if (options.load_format != LoadFormat::kDummy) {
    speculation->weights =
        quantization_of(*speculation, /*is_dummy=*/false)
            .open_checkpoint(resolve_draft(options.speculation, /*needs_weights=*/true));
  }
  return speculation->weights.get();
}

}  // namespace sapwood
