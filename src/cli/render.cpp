// `sapwood render`: the prompt that a chat request becomes.
#include "base/text_file.h"
#include "checkpoint/gguf/gguf.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "engine/setup/assembly.h"

namespace sapwood::cli {

void run_render(const Settings& settings) {
  const ModelSource& source = settings.engine.source;
  const std::filesystem::path path = resolve_tokenizer(source);
  const auto chat_template =
      gguf::is_model_file(path)
          ? ChatTemplate::from_settings(gguf::read_template_settings(path), source.chat_template)
          : ChatTemplate::load(path, source.chat_template);
  if (chat_template == nullptr) {
    throw StartupError("{} has no chat template; name one with --chat-template", source.model_path);
  }
  const Result<Json> request = Json::parse(clean_text(read_all_input()));
  if (!request) {
    throw StartupError("standard input: {}", request.error().message);
  }
  if (!request->is_object()) {
    throw StartupError("standard input must be a JSON object, not {}", request->kind());
  }
  const Result<std::string> prompt = chat_template->render(*request);
  if (!prompt) {
    throw StartupError("{}", prompt.error().message);
  }
  print(*prompt);
}

}  // namespace sapwood::cli
