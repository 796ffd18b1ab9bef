// Binds the ops of latent attention to their kernels.
#pragma once

#include "backend/cuda/context.h"
#include "ops/latent.h"

namespace sapwood::cuda {

std::unique_ptr<HeadProductOp> bind_head_product(Context& context, const MatrixSpec& spec);
std::unique_ptr<LatentAttentionOp> bind_latent_attention(Context& context,
                                                         const LatentAttentionSpec& spec);
std::unique_ptr<IndexerOp> bind_indexer(Context& context, const IndexerSpec& spec);

}  // namespace sapwood::cuda
