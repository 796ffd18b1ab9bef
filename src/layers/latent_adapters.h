// Where adapters enter latent attention, whose products take the checkpoint's rows in other orders.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layers/builder.h"
#include "layers/step.h"

namespace sapwood {

struct LatentAttentionSettings;

// These rows of a module that all ranks have whole.
Projection listed_projection(std::string module, int inputs, std::vector<int> rows);

// The content parts of the heads' queries, and then their rotary parts.
std::vector<Projection> query_projections(const Builder& builder,
                                          const LatentAttentionSettings& settings);

// Lets adapters have an indexer's modules where the context is too short for it to run.
void excuse_indexer(const Builder& builder, const LatentAttentionSettings& settings);

// The two products that kv_b_proj becomes.
class HeadSites {
 public:
  HeadSites() = default;
  HeadSites(const Builder& builder, const LatentAttentionSettings& settings);

  void absorb(Step& step, const HeadProductOp& op, Tensor queries, Tensor latents) const {
    run(step, keys_, op, queries, latents);
  }
  void expand(Step& step, const HeadProductOp& op, Tensor latents, Tensor values) const {
    run(step, values_, op, latents, values);
  }

 private:
  static void run(Step& step, const std::optional<LowRankSite>& site, const HeadProductOp& op,
                  Tensor input, Tensor output);

  std::optional<LowRankSite> keys_;
  std::optional<LowRankSite> values_;
};

}  // namespace sapwood
