  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec&) override {
    throw StartupError("the CUDA back end has no kernels for latent attention");
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec&) override {
    throw StartupError("the CUDA back end has no kernels for latent attention");
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec&) override {
    throw StartupError("the CUDA back end has no kernels for latent attention");
  }
