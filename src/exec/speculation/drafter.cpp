#include "exec/speculation/drafter.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "layers/decoder.h"

namespace sapwood {
namespace {

constexpr int kPageAlignmentBytes = 16;

// A group of its own would take memory from a model that has only windows.
ClaimId claim_tokens(const Builder& builder, const CacheLayout& layout) {
  Retention longest{Retention::Kind::kWindow, 0};
  for (const CacheGroup& group : layout.groups) {
    const Retention& retention = group.retention;
    const bool is_longer = retention.kind == longest.kind && retention.tokens > longest.tokens;
    longest = retention.kind == Retention::Kind::kAll || is_longer ? retention : longest;
  }
  const int64_t page_bytes = round_up(layout.page_tokens * sizeof(TokenId), kPageAlignmentBytes);
  return builder.claim(builder.cache_group(longest.tokens > 0 ? longest : Retention{}),
                       {"tokens", "int32", page_bytes, 1});
}

std::unique_ptr<DraftModel> build_model(Backend& backend, const Builder& builder,
                                        const Model& target, const ExecutorOptions& options) {
  const SpeculationOptions& speculation = *options.speculation;
  backend.set_cache_code(speculation.cache_code.value_or(options.backend.cache_code));
  try {
    return speculation.build(builder, dynamic_cast<const Decoder&>(target));
  } catch (const StartupError& error) {
    throw StartupError("the draft {} does not fit the target: {}", speculation.draft_name,
                       error.what());
  }
}

}  // namespace

Drafter::Drafter(Backend& backend, const Builder& builder, Assembly& assembly, const Model& target,
                 const ExecutorOptions& options)
    : drafts(assembly.mesh.is_last_stage()),
      target_claims(static_cast<int>(assembly.claims.size())),
      op(backend.bind_speculation()) {
  const SpeculationOptions& speculation = *options.speculation;
  const Builder own = builder.for_draft(speculation.weights.get());
  assembly.ops.push_back({"speculation", op.get()});
  if (!drafts) {
    return;
  }
  if (!speculation.build) {
    token_claim = claim_tokens(own, assembly.layout);
    return;
  }
  model = build_model(backend, own, target, options);
  traits = model->traits();
  assembly.layout.lookahead = traits.is_head() ? 1 : 0;
  std::vector<int>& tapped = assembly.outline.tapped_layers = traits.taps;
  tapped.erase(std::ranges::unique(tapped).begin(), tapped.end());

  is_recurrent = std::ranges::any_of(
      std::span(assembly.claims).subspan(target_claims), [&](const Assembly::Claim& claim) {
        return assembly.layout.groups[claim.group].retention.kind == Retention::Kind::kSnapshot;
      });
}

}  // namespace sapwood
