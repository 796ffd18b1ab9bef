  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) override {
    return make_head_product(*this, workers_, spec);
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) override {
    return make_latent_attention(workers_, spec, options());
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) override {
    return make_indexer(workers_, spec, options());
  }
