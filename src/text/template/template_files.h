// Finds a checkpoint's chat templates and special tokens where transformers looks for them. A
// checkpoint with no template may have a built-in one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/json.h"

namespace sapwood {

struct TemplateSource {
  std::string origin;  // for messages
  std::string text;
};

// A checkpoint may name other templates too, but no request can select them.
struct TemplateSources {
  std::optional<TemplateSource> standard;
  std::optional<TemplateSource> tool_use;  // preferred when a request offers tools
};

// All three throw a StartupError that names the file.
TemplateSources read_template_file(const std::filesystem::path& path);
TemplateSources read_checkpoint_templates(const std::filesystem::path& folder);

// An object such as {"bos_token": "<s>", "eos_token": "</s>"}.
Json read_special_tokens(const std::filesystem::path& folder);

// From the content of a tokenizer_config.json alone.
TemplateSources templates_in(const Json& settings);
Json special_tokens_in(const Json& settings);

}  // namespace sapwood
