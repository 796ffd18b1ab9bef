  // Loads the matrix too, as `load_matrix` does.
  virtual std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec) = 0;
  virtual std::unique_ptr<LatentAttentionOp> bind_latent_attention(
      const LatentAttentionSpec& spec) = 0;
  virtual std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) = 0;
