// The settings of latent attention, which its families spell alike.
#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "layers/latent_attention.h"

namespace sapwood {

// Dense, with interleaved rotation unless `qk_rope_head_dim` is 0, and an epsilon of 1e-6.
LatentAttentionSettings read_latent_attention(const Config& config);

// One for each of `layers` layers, all of which are listed even if some have no attention.
std::vector<IndexerSettings> read_indexers(const Config& config,
                                           const LatentAttentionSettings& attention, int layers);

}  // namespace sapwood
