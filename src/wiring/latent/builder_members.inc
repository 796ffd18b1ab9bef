  std::unique_ptr<HeadProductOp> bind_head_product(const MatrixSpec& spec,
                                                   std::string label) const {
    return labeled(backend_.bind_head_product(spec), std::move(label));
  }
  std::unique_ptr<LatentAttentionOp> bind_latent_attention(const LatentAttentionSpec& spec) const {
    return labeled(backend_.bind_latent_attention(spec),
                   spec.sparsity ? "sparse latent attention" : "latent attention");
  }
  std::unique_ptr<IndexerOp> bind_indexer(const IndexerSpec& spec) const {
    return labeled(backend_.bind_indexer(spec), "indexer");
  }
  // Where an indexer leaves its choice for its own and later layers: int32 [step_tokens, columns].
  Tensor selection(int columns) const {
    if (!assembly_.selection_memory) {
      assembly_.selection_memory =
          backend_.allocate(int64_t{limits_.step_tokens} * columns * element_bytes(DType::kI32));
      assembly_.selection_columns = columns;
    }
    SAPWOOD_CHECK(columns == assembly_.selection_columns);
    return Tensor::dense(assembly_.selection_memory.get(), DType::kI32, limits_.step_tokens, columns);
  }
