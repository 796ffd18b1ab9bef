  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) override {
    return cuda::bind_head_product(context_, spec);
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) override {
    return cuda::bind_latent_attention(context_, spec);
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) override {
    return cuda::bind_indexer(context_, spec);
  }
