// A GGUF file as a model: its config, weights and tokenizer, each in the terms of transformers.
// Everything here throws a StartupError that names the file.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/json.h"
#include "checkpoint/checkpoint.h"

namespace sapwood::gguf {

// A model is either a folder or such a file.
bool is_model_file(const std::filesystem::path& model);

// What config.json would hold.
Json read_config(const std::filesystem::path& path);

std::unique_ptr<Checkpoint> open_weights(const std::filesystem::path& path);

struct TokenizerFiles {
  std::string tokenizer;  // the text of tokenizer.json
  Json settings;          // tokenizer_config.json, with the chat template
};

TokenizerFiles read_tokenizer(const std::filesystem::path& path);
// Only those settings, which need no knowledge of how text is split.
Json read_template_settings(const std::filesystem::path& path);

}  // namespace sapwood::gguf
