Blueprint glm4_moe(const Config& file);
Blueprint gpt_oss(const Config& file);
Blueprint mixtral(const Config& file);
Blueprint qwen2_moe(const Config& file);
Blueprint qwen3_moe(const Config& file);
