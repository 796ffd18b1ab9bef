// Every kind of draft model is a function that reads a config into its factory. All throw a
// StartupError, as a family does.
#pragma once

#include <variant>

#include "checkpoint/config.h"
#include "layers/attention.h"
#include "layers/draft_model.h"
#include "layers/feed_forward.h"
#include "layers/latent_attention.h"
#include "layers/model.h"

namespace sapwood::drafts {

DraftFactory eagle(const Config& file);
DraftFactory eagle3(const Config& file);
DraftFactory standalone(int vocabulary, const ModelFactory& build);

// The block for multi-token prediction that some families store beside their own.
struct PredictorSettings {
  enum class Layout : uint8_t {
    kDeepseek,  // as one more layer
    kQwen,      // under "mtp"
  };

  Layout layout = Layout::kDeepseek;
  std::variant<AttentionSettings, LatentAttentionSettings> attention;
  FeedForwardSettings mlp;
};

DraftFactory predictor(PredictorSettings settings);

}  // namespace sapwood::drafts
