// The CPU's ops for latent attention. They run on the kernels of products and of plain attention.
#pragma once

#include "backend/cpu/ops.h"
#include "backend/cpu/packed_matrix.h"
#include "ops/latent.h"

namespace sapwood::cpu {

std::unique_ptr<HeadProductOp> make_head_product(Backend& backend, Workers& workers,
                                                 const MatrixSpec& spec);
std::unique_ptr<LatentAttentionOp> make_latent_attention(Workers& workers,
                                                         const LatentAttentionSpec& spec,
                                                         const BackendOptions& options);
std::unique_ptr<IndexerOp> make_indexer(Workers& workers, const IndexerSpec& spec,
                                        const BackendOptions& options);

// A product that is small enough for one thread to pack and multiply, in its own scratch memory.
class SmallProduct {
 public:
  static constexpr int kMaxRows = 192;  // a multiple of every tile's height

  // Reserves the scratch memory, and `spare_bytes` more for the caller.
  SmallProduct(Workers& workers, int inputs, int64_t spare_bytes = 0);

  std::byte* spare(int thread) const;
  void pack(int thread, int row, const float* values) const;
  // The packed rows, as many as `output` has, times consecutive panels.
  void multiply(int thread, const Word* panels, int64_t panel_words, Tensor output) const;
  // Packs `input` as the matrix wants it, and multiplies.
  void multiply(int thread, const PackedMatrix& matrix, Tensor input, Tensor output) const;

 private:
  PackedRows packed(int thread) const;

  Workers& workers_;
  int inputs_;
  int64_t packed_bytes_;
};

}  // namespace sapwood::cpu
