// Turns a conversation into a prompt, byte for byte as transformers does.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/json.h"

namespace sapwood {

// Immutable, and safe to use from many threads.
class ChatTemplate {
 public:
  // Uses `template_file` unless it is empty, and else the folder's own template. Special tokens
  // come from the folder. Returns null if there is no template; throws a StartupError if it is
  // broken.
  static std::unique_ptr<ChatTemplate> load(const std::filesystem::path& folder,
                                            const std::filesystem::path& template_file);
  // The same, where the content of a tokenizer_config.json stands in for the folder.
  static std::unique_ptr<ChatTemplate> from_settings(const Json& settings,
                                                     const std::filesystem::path& template_file);

  virtual ~ChatTemplate() = default;

  // `request` is the body of a chat completion: `messages`, `tools`, `chat_template_kwargs`,
  // `continue_final_message` and so on. Checks those fields, and ignores the others.
  virtual Result<std::string> render(const Json& request) const = 0;
};

}  // namespace sapwood
