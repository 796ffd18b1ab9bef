Blueprint glm5_next(const Config& file);
Blueprint nemotron_h(const Config& file);
Blueprint qwen3_5(const Config& file);
Blueprint qwen3_5_moe(const Config& file);
Blueprint qwen3_next(const Config& file);
