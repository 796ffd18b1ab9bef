Blueprint deepseek_v2(const Config& file);
Blueprint deepseek_v3(const Config& file);
Blueprint deepseek_v32(const Config& file);
Blueprint glm4_moe_lite(const Config& file);
Blueprint glm_moe_dsa(const Config& file);
