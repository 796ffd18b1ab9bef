// The CPU's ops for latent attention. They run on the kernels of products and of plain attention.
#pragma once

#include "backend/cpu/ops.h"
#include "ops/latent.h"

namespace sapwood::cpu {

std::unique_ptr<HeadProductOp> make_head_product(Backend& backend, Workers& workers,
                                                 const MatrixSpec& spec);
std::unique_ptr<LatentAttentionOp> make_latent_attention(Workers& workers,
                                                         const LatentAttentionSpec& spec,
                                                         const BackendOptions& options);
std::unique_ptr<IndexerOp> make_indexer(Workers& workers, const IndexerSpec& spec,
                                        const BackendOptions& options);

}  // namespace sapwood::cpu
